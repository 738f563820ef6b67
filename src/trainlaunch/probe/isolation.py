"""Keeps the script's patches from affecting the probe, and the probe's bugs from the script.

The probe takes its clocks and threads from this file, which is loaded before gevent or a mock can
replace them. And it runs its hooks in `with contained`. A plain `except Exception` would not do: a
signal handler of the script's can raise at any line of ours, and that exception must get through.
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
    "is_installed",
    "main_thread",
    "now",
    "sleep",
    "start_new_thread",
    "wall_time",
]

FOLDER = os.path.dirname(__file__)
_LIBRARY = os.path.dirname(os.__file__)

# This list holds the main thread's id. Under gevent, `threading.main_thread` has a greenlet's.
main_thread = [get_ident()]
os.register_at_fork(after_in_child=lambda: main_thread.__setitem__(0, get_ident()))


def now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


def wall_time() -> float:
    return clock_gettime(CLOCK_REALTIME)


def is_installed(file: str) -> bool:
    """Say whether a file belongs to Python, to a library or to the probe, and not to the script."""
    return file.startswith((_LIBRARY, FOLDER, "<frozen ")) or "-packages/" in file


class Contained:
    """A `with` block that swallows our own exceptions, and prints `complaint` at the first one."""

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
    """Say whether the traceback stays within the probe, torch and the standard library.

    A signal handler counts as the script's code wherever it is defined, since we never call one.
    """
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
