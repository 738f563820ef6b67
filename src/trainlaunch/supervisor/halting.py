"""What the coordinator has said about the early end of a launch."""

import asyncio
from dataclasses import dataclass, field

from trainlaunch.coordinator.messages import Gone
from trainlaunch.diagnose.cause import Cause


@dataclass
class Halting:
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # None if it is for a stop.
    cause: Cause | None = None
    gone: Gone = field(default_factory=lambda: Gone(0))
