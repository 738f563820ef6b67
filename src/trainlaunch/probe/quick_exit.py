"""Spares a restart the second that Python takes to free a framework's objects one by one.

It does so only after a failure, and only where freeing them would do nothing but run libraries'
finalizers, which it runs itself. A rank loads this before its script, so it imports only what the
probe has loaded.
"""

from __future__ import annotations

import _io
import atexit
import ctypes
import gc
import os
import sys
from itertools import compress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# It names a file that the supervisor makes while a failed attempt ends. `bootstrap` has this name too.
VARIABLE = "_TRAINLAUNCH_FAILED"
# Their finalizers only give back what the kernel takes back anyway, or redraw a bar.
_HARMLESS = {"torch", "tqdm", "socket", "builtins", "_io", "io", "multiprocessing", "subprocess"}
# The probe's own socket is one such.
_HARMLESS |= {__name__.partition(".")[0]}
_Generator: Any = type(_ for _ in ())


def install(failure_mark: str) -> None:
    pid, call_finalizer = os.getpid(), ctypes.pythonapi.PyObject_CallFinalizer

    def at_collection(phase: str, _: object) -> None:
        """The last ones begin when the exit functions have run. Frozen objects escape them."""
        try:
            if phase == "start" and sys.is_finalizing() and not _has_file_to_write():
                objects = _objects_that_would_act()
                if all(map(_has_librarys_finalizer, objects)):
                    # Unlike a call of `__del__`, this keeps Python from calling it again.
                    for one in objects:
                        call_finalizer(ctypes.py_object(one))
                    gc.freeze()
        except Exception:
            pass

    def at_exit() -> None:
        if os.getpid() == pid and (hasattr(sys, "last_value") or os.path.exists(failure_mark)):
            gc.callbacks.append(at_collection)

    atexit.register(at_exit)


def _has_file_to_write() -> bool:
    for link in os.scandir("/proc/self/fd"):
        # The link's own mode tells how the file was opened.
        is_for_writing = int(link.name) > 2 and link.stat(follow_symlinks=False).st_mode & 0o200
        if is_for_writing and os.path.isfile(os.readlink(link)):
            return True
    return False


def _objects_that_would_act() -> list[object]:
    objects = gc.get_objects()
    kinds = list(map(type, objects))
    finalized = {kind for kind in set(kinds) if hasattr(kind, "__del__")}
    return list(filter(_would_act, compress(objects, map(finalized.__contains__, kinds))))


def _has_librarys_finalizer(one: Any) -> bool:
    code = getattr(type(one).__del__, "__code__", None)
    return "-packages/" in getattr(code, "co_filename", "")


def _would_act(one: object) -> bool:
    if isinstance(one, (_io.BufferedWriter, _io.BufferedRandom, _io.TextIOWrapper)):
        flushed = (sys.stdout, sys.stderr)  # By Python itself.
        is_flushed = any(one is own or one is getattr(own, "buffer", None) for own in flushed)
        return not (is_flushed or one.closed) and one.writable()
    if isinstance(one, _Generator):  # One of the script's may have a `finally` to run.
        return bool(one.gi_frame) and "-packages/" not in one.gi_code.co_filename
    return type(one).__module__.partition(".")[0] not in _HARMLESS
