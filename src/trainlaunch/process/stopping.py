"""Whether the job is being stopped, and how much time that leaves."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from signal import SIGTERM, Signals

# The clock of files' times, which is up to a tick behind `time.time`.
_CLOCK_REALTIME_COARSE = 5


@dataclass
class Stopping:
    grace: float
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # Set by a second Ctrl-C: wait for nothing any longer.
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    # When the grace ends. And when it began, to compare with the times of files.
    deadline: float = math.inf
    file_time: int = 0
    # For the ranks that handle it. The others get SIGTERM.
    signal: Signals = SIGTERM

    def begin(self) -> None:
        self.deadline = time.monotonic() + self.grace
        self.file_time = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self.begun.set()

    def time_left(self) -> float:
        return self.deadline - time.monotonic()
