"""Reports the two endings that have no traceback: an exit with an error, and a fatal signal."""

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
# This exceeds the size of any `struct sigaction`, which begins with the handler's address.
_ACTION_SIZE = 256
_ADDRESS = slice(ctypes.sizeof(ctypes.c_void_p))

_sigaction = ctypes.CDLL(None).sigaction
_sys_exit, _os_exit = sys.exit, os._exit
# A forked process has the hooks already, and only replaces the one listener in this list.
_listeners: list[Callable[[SystemExit, bool], None]] = []


def watch_exits(listener: Callable[[SystemExit, bool], None]) -> None:
    """Call `listener` when the script exits with an error.

    It gets the SystemExit, and whether the process is about to end without any clean-up.
    """
    if not _listeners:
        _watch_code()
        # pickle looks `os._exit` up in `posix`, so that name is replaced too.
        exit_at_once = _like_builtin(_os_exit, _exit_at_once)
        vars(os)["_exit"] = vars(sys.modules["posix"])["_exit"] = exit_at_once
        if sys.version_info < (3, 12):
            vars(sys)["exit"] = _like_builtin(_sys_exit, _exit_with_an_object())
    _listeners[:] = [listener]


class FaultDump:
    """Has faulthandler send the stacks at a fatal signal to the supervisor.

    A process has only one faulthandler. While ours is on, the script's `enable` would install
    nothing, and its `disable` would remove the script's own signal handlers. So the script's first
    call of either turns ours off.
    """

    def __init__(self, fd: int) -> None:
        self._ours: dict[int, bytes] = {}
        self._functions = {
            name: getattr(faulthandler, name) for name in ("enable", "disable", "is_enabled")
        }
        if faulthandler.is_enabled():  # The user has set PYTHONFAULTHANDLER.
            return
        faulthandler.enable(fd)
        self._ours = {number: _action(number) for number in _FATAL}
        for name in ("enable", "disable"):
            setattr(faulthandler, name, self._ending_ours_first(self._functions[name]))
        vars(faulthandler)["is_enabled"] = self._is_enabled_by_script
        # What a forked child dumps would be taken for its parent's.
        os.register_at_fork(after_in_child=self.end)

    def end(self) -> None:
        """Turn our faulthandler off, but keep any handler that was installed over it."""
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
    """Watch `SystemExit.code`, which Python reads just before it exits.

    Python has no hook for an exit, and frees the exception before any exit function runs.
    """
    member, caller = vars(SystemExit)["code"], sys._getframe

    def code(error: SystemExit) -> object:
        value = member.__get__(error)
        with contained:
            # If there is no frame above this one, Python itself is reading the code.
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
    """Find the exit's traceback. Before 3.12, the exception holds only a part of it, or none."""
    for generation in range(3):
        for found in reversed(gc.get_objects(generation)):
            if type(found) is TracebackType and found.tb_frame.f_back is None:
                return found
    return None


def _like_builtin(original: Any, function: Callable[..., None]) -> Any:
    """Wrap `function` so that, like a built-in, it never binds as a method and pickles by name."""
    members = {"__call__": staticmethod(function), "__reduce__": lambda _: original.__name__}
    return functools.update_wrapper(type("function", (), members)(), original)


class _ExitObject:
    """ctypes converts an argument of this type from an exit status to the SystemExit for it."""

    @staticmethod
    def from_param(status: Any) -> object:
        try:
            _sys_exit(status)
        except SystemExit as error:
            return ctypes.py_object(error.with_traceback(None))


def _exit_with_an_object() -> Callable[..., None]:
    """Make a `sys.exit` that raises an object. Before 3.12 there is none unless it is caught.

    The raising is left to C, as 3.10 would keep a frame of ours in the script's traceback.
    """
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, _ExitObject)  # type: ignore[arg-type]
    # The flag 1 marks an input, and the status is None by default.
    parameters: Any = (1, "kind"), (1, "status", None)
    set_error = prototype(("PyErr_SetObject", ctypes.pythonapi), parameters)
    return functools.partial(set_error, SystemExit)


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
