"""Keeps our own faults from the script, and lets the script's exceptions pass.

A signal's handler can raise at any line of ours, so `except Exception` would swallow its exception.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from time import CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, clock_gettime_ns, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

__all__ = [
    "CLOCK_MONOTONIC",
    "FOLDER",
    "Contained",
    "allocate_lock",
    "clock_gettime_ns",
    "contained",
    "get_ident",
    "get_native_id",
    "main_thread",
    "now",
    "sleep",
    "start_new_thread",
    "wall_time",
]

FOLDER = os.path.dirname(__file__)
_LIBRARY = os.path.dirname(os.__file__)

# Under gevent, `threading.main_thread` has the id of a greenlet.
main_thread = [get_ident()]
os.register_at_fork(after_in_child=lambda: main_thread.__setitem__(0, get_ident()))


def now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


def wall_time() -> float:
    return clock_gettime(CLOCK_REALTIME)


class Contained:
    """A `with` block that ends at a fault of ours. With a `complaint`, it says so on stderr."""

    def __init__(self, complaint: str = "") -> None:
        self._complaint = complaint
        self.has_failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: object, trace: TracebackType | None) -> bool:
        if not (isinstance(error, Exception) and _is_ours(trace)):
            return False
        if self._complaint and not self.has_failed:
            sys.stderr.write(f"trainlaunch: {self._complaint}: {error!r}\n")
        self.has_failed = True
        return True


contained = Contained()


def _is_ours(trace: TracebackType | None) -> bool:
    """We call only Python's library and torch, and never the handlers that these install."""
    handlers = map(_signal.getsignal, range(1, _signal.NSIG))
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    while trace:
        code = trace.tb_frame.f_code
        file = code.co_filename
        is_standard = file.startswith((_LIBRARY, "<frozen ")) and "-packages/" not in file
        if code in codes or not (is_standard or file.startswith(FOLDER) or "/torch/" in file):
            return False
        trace = trace.tb_next
    return True
