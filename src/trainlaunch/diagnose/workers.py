"""Finds the data-loader worker behind a rank's exception, which torch raises wherever it stands."""

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import dropwhile

from trainlaunch.diagnose import chains
from trainlaunch.diagnose.tracebacks import Crash, Frame, dumped_stack, user_frames

_DEATH = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d+)[\d, ]*\) (?:is killed by signal: ([^.]+)\.(.*)"
    r"|exited unexpectedly(?: with exit code (\d+))?)"
)
_SIGNALS = {signal.strsignal(number): number for number in signal.Signals}


@dataclass(frozen=True)
class DeadWorker:
    pid: int
    # The exit code, or minus the signal. None if nobody has told.
    status: int | None
    # faulthandler's dump, and the worker's own part of the stack in it.
    fault: str
    frames: tuple[Frame, ...]
    # What torch adds, as it does of shared memory after SIGBUS.
    hint: str


def find_dead_worker(
    crash: Crash, statuses: Mapping[int, int], faults: Mapping[int, str]
) -> DeadWorker | None:
    """`statuses` and `faults` are those of the rank's children, by pid."""
    of_torch = (link for link in chains.links(crash) if not user_frames(link.frames[-1:]))
    if not (deaths := [found for link in of_torch if (found := _DEATH.match(link.message))]):
        return None
    pid, name, hint, code = deaths[-1].groups("")
    status = -_SIGNALS[name] if name in _SIGNALS else int(code) if code else statuses.get(int(pid))
    fault = faults.get(int(pid), "").partition("Extension modules:")[0]
    # A fork's stack begins with that of its parent.
    stack = dumped_stack(fault)
    own = tuple(dropwhile(lambda frame: frame.function != "_worker_loop", stack)) or stack
    return DeadWorker(int(pid), status, fault, own, hint.strip())
