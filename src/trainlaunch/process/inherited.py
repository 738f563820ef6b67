"""Keeps our own descendants apart from the children that we inherit through `exec`.

After `exec > >(tee log); exec trainlaunch train`, the `tee` is our child. We must not kill it, and
as PID 1 we must not exit before it has written the end of the log.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from trainlaunch.probe.keeper import adopt_orphans
from trainlaunch.process import signals

_INTERVAL = 0.01
# A reader never sees the end of its input while another process still holds the pipe, so then we
# wait only this long.
_SHARED_PATIENCE = 2.0


class Orphans:
    """Adopts the descendants of a child that was killed. Create it before any child is started."""

    def __init__(self) -> None:
        adopt_orphans()
        # Whatever we start gets a new session, so the sessions that exist now are not ours.
        self._foreign = {_session(process) for process in signals.tree(psutil.Process())}

    def kill(self) -> list[psutil.Process]:
        """Kill our descendants, except the inherited ones, and return those that were alive."""
        below = signals.descendants(psutil.Process())
        ours = [p for p in below if _session(p) not in self._foreign and signals.is_alive(p)]
        signals.send(ours, signal.SIGKILL)
        return ours


def outlast_log_readers(patience: float, out_of_time: Callable[[], bool] = bool) -> None:
    """As PID 1, close our stdout and stderr, and wait for the children that read them.

    The kernel kills every process in the container when PID 1 exits.
    """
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
        # This is checked every time, because a reader's own child may be among `others`, if it
        # ended before the reader's descendants were listed.
        is_shared = any(map(signals.is_alive, others))
        if time.monotonic() - start > (_SHARED_PATIENCE if is_shared else patience):
            return
        time.sleep(_INTERVAL)


def _session(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getsid(process.pid)
    return None
