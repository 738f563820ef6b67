"""The children that we inherit through `exec`, such as a `tee` for our log. They are not ours."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from trainlaunch.probe.keeper import adopt_orphans
from trainlaunch.process import signals

_INTERVAL = 0.01
# For a reader that will never see the end of its input, because another process writes to it too.
_SHARED_PATIENCE = 2.0


class Orphans:
    """Adopts what a killed child leaves behind. Make it before the first child is started."""

    def __init__(self) -> None:
        adopt_orphans()
        # All that we start is in a new session.
        self._foreign = {_session(process) for process in signals.tree(psutil.Process())}

    def kill(self) -> list[psutil.Process]:
        """Return those that were still there."""
        below = signals.descendants(psutil.Process())
        ours = [p for p in below if _session(p) not in self._foreign and signals.is_alive(p)]
        signals.send(ours, signal.SIGKILL)
        return ours


def outlast_log_readers(patience: float, out_of_time: Callable[[], bool] = bool) -> None:
    """The end of PID 1 kills all. So close our streams, and let their readers finish first."""
    if os.getpid() != 1:
        return
    pipes = {os.fstat(fd).st_ino for fd in (1, 2) if not os.isatty(fd)}
    holders = [p for p in signals.descendants(psutil.Process()) if signals.holds_pipe(p, pipes)]
    readers = [process for process in holders if signals.holds_pipe(process, pipes, ["0"])]
    filters = {member for reader in readers for member in signals.tree(reader)}
    if not filters:
        return
    for fd in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    start, others = time.monotonic(), set(holders) - filters
    while any(map(signals.is_alive, filters)) and not out_of_time():
        # Asked anew each time: a filter's own child may have ended before its process tree was listed.
        is_shared = any(map(signals.is_alive, others))
        if time.monotonic() - start > (_SHARED_PATIENCE if is_shared else patience):
            return
        time.sleep(_INTERVAL)


def _session(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getsid(process.pid)
    return None
