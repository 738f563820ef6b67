"""Tells where a script has asked to exit with an error, for which Python prints no traceback.

Python has no hook for that, and has freed the SystemExit before any exit function runs. Its last
use of the exception is to read `code`, so that attribute is watched. `os._exit` is wrapped.
"""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from .isolation import contained

_FATAL = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
# More than any `struct sigaction`, which begins with the handler's address.
_ACTION_SIZE = 256
_ADDRESS = slice(ctypes.sizeof(ctypes.c_void_p))

_sigaction = ctypes.CDLL(None).sigaction
_sys_exit, _os_exit = sys.exit, os._exit
# A forked process has the hooks already, and only replaces the listener.
_listeners: list[Callable[[SystemExit, bool], None]] = []


def watch_exits(listener: Callable[[SystemExit, bool], None]) -> None:
    """The listener gets the exception, and whether the process is about to end without clean-up."""
    if not _listeners:
        _watch_code()
        # pickle finds it by its name in `posix`.
        vars(os)["_exit"] = vars(sys.modules["posix"])["_exit"] = _like_builtin(
            _os_exit, _exit_at_once
        )
        if sys.version_info < (3, 12):
            vars(sys)["exit"] = _like_builtin(_sys_exit, _exit_with_an_object)
    _listeners[:] = [listener]


class FaultDump:
    def __init__(self, fd: int) -> None:
        self._ours: dict[int, bytes] = {}
        self._functions = {
            name: getattr(faulthandler, name) for name in ("enable", "disable", "is_enabled")
        }
        if faulthandler.is_enabled():  # By PYTHONFAULTHANDLER.
            return
        faulthandler.enable(fd)
        self._ours = {number: _action(number) for number in _FATAL}
        for name in ("enable", "disable"):
            setattr(faulthandler, name, self._ending_ours_first(self._functions[name]))
        vars(faulthandler)["is_enabled"] = self._is_enabled_by_script
        # What a forked child dumps would be taken for its parent's.
        os.register_at_fork(after_in_child=self.end)

    def end(self) -> None:
        """Turn ours off, and keep the handlers that have been installed over it."""
        ours, self._ours = self._ours, {}
        current = {number: _action(number) for number in ours}
        if ours:
            self._functions["disable"]()
        for number, action in current.items():
            if action[_ADDRESS] != ours[number][_ADDRESS]:
                _sigaction(number, action, None)

    def _is_enabled_by_script(self) -> bool:
        return not self._ours and bool(self._functions["is_enabled"]())

    def _ending_ours_first(self, function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            self.end()
            return function(*arguments, **options)

        return call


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


def _like_builtin(original: Any, function: Callable[..., None]) -> Any:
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


def _action(number: int) -> bytes:
    action = ctypes.create_string_buffer(_ACTION_SIZE)
    _sigaction(number, None, action)
    return action.raw
