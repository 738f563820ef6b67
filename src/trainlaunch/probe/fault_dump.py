"""Has faulthandler dump the stacks of a fatal signal to the supervisor, until the script wants it.

A process has one faulthandler. With ours on, the script's `enable` would not install it, and its
`disable` would remove the script's own signal handlers. So its first call turns ours off.
"""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import os
import signal
from typing import Any

_FATAL = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
# More than any `struct sigaction`, which begins with the handler's address.
_ACTION_SIZE = 256
_ADDRESS = slice(ctypes.sizeof(ctypes.c_void_p))

_sigaction = ctypes.CDLL(None).sigaction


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
            setattr(faulthandler, name, self._yielding(self._functions[name]))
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

    def _yielding(self, function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            self.end()
            return function(*arguments, **options)

        return call


def _action(number: int) -> bytes:
    action = ctypes.create_string_buffer(_ACTION_SIZE)
    _sigaction(number, None, action)
    return action.raw
