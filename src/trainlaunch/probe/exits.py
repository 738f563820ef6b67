"""Tells where a script has asked to exit with an error, for which Python prints no traceback.

Python has no hook for that, and has freed the SystemExit before any exit function runs. Its last
use of the exception is to read `code`, so that attribute is watched. `os._exit` is wrapped.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from .own_faults import contained

_sys_exit, _os_exit = sys.exit, os._exit
# A forked process has the hooks already, and only replaces the listener.
_listeners: list[Callable[[SystemExit, bool], None]] = []


def watch(listener: Callable[[SystemExit, bool], None]) -> None:
    """The listener gets the exception, and whether the process is about to end without clean-up."""
    if not _listeners:
        _watch_code()
        # pickle finds it by its name in `posix`.
        vars(os)["_exit"] = vars(sys.modules["posix"])["_exit"] = _like(_os_exit, _exit_at_once)
        if sys.version_info < (3, 12):
            vars(sys)["exit"] = _like(_sys_exit, _exit_with_an_object)
    _listeners[:] = [listener]


def _watch_code() -> None:
    member, caller = vars(SystemExit)["code"], sys._getframe

    def code(error: SystemExit) -> object:
        value = member.__get__(error)
        with contained:
            # With no frame above this one, the reader is Python itself.
            if caller().f_back is None and value not in (None, 0):
                if sys.version_info < (3, 12):
                    error.__traceback__ = _last_traceback() or error.__traceback__
                _listeners[0](error, False)
        return value

    forget_lookups = ctypes.pythonapi.PyType_Modified
    gc.get_referents(vars(SystemExit))[0]["code"] = property(
        code, member.__set__, member.__delete__
    )
    forget_lookups(ctypes.py_object(SystemExit))


def _last_traceback() -> TracebackType | None:
    """Before 3.12, an exception has its traceback only as far as the last block that caught it."""
    for generation in range(3):
        for found in reversed(gc.get_objects(generation)):
            if type(found) is TracebackType and found.tb_frame.f_back is None:
                return found
    return None


def _like(original: Any, function: Callable[..., None]) -> Any:
    """Like a built-in function, this becomes no method in a class, and is pickled by its name."""
    members = {"__call__": staticmethod(function), "__reduce__": lambda _: original.__name__}
    return functools.update_wrapper(type("function", (), members)(), original)


def _exit_with_an_object(status: Any = None, /) -> None:
    """Before 3.12, `sys.exit` makes no exception object unless something catches it."""
    try:
        _sys_exit(status)
    except SystemExit as error:
        error.__traceback__ = None  # This frame is not the script's.
        raise


def _exit_at_once(status: int) -> None:
    try:
        if status:
            error = SystemExit(status)
            error.__context__ = sys.exc_info()[1]
            frame: FrameType | None = sys._getframe().f_back
            while frame:
                place = frame, frame.f_lasti, frame.f_lineno
                error.__traceback__ = TracebackType(error.__traceback__, *place)
                frame = frame.f_back
            _listeners[0](error, True)
    finally:
        _os_exit(status)
