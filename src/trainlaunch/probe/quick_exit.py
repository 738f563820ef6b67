"""Saves a restart the second that Python takes to free a framework's objects one by one.

It acts only after a failure, and only if freeing the objects would do nothing but run libraries'
finalizers, which it then runs itself. A rank loads this file before its script, so the file imports
only what the probe has loaded.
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

# The supervisor makes the file that this variable names while a failed attempt ends. `bootstrap.py`
# repeats the name.
VARIABLE = "_TRAINLAUNCH_FAILED"
# These packages' finalizers only give back what the kernel takes back anyway, or redraw a bar.
_HARMLESS = {"torch", "tqdm", "socket", "builtins", "_io", "io", "multiprocessing", "subprocess"}
# The same holds for the probe's own socket.
_HARMLESS |= {__name__.partition(".")[0]}
_Generator: Any = type(_ for _ in ())


def install(failure_mark: str) -> None:
    pid, call_finalizer = os.getpid(), ctypes.pythonapi.PyObject_CallFinalizer

    def at_collection(phase: str, _: object) -> None:
        """Freeze all objects as the final collections begin, so that those skip them."""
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
        # The symbolic link's own mode tells how the file was opened.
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
        flushed = (sys.stdout, sys.stderr)  # Python flushes these itself.
        is_flushed = any(one is own or one is getattr(own, "buffer", None) for own in flushed)
        return not (is_flushed or one.closed) and one.writable()
    if isinstance(one, _Generator):  # The script's generators may have a `finally` to run.
        return bool(one.gi_frame) and "-packages/" not in one.gi_code.co_filename
    return type(one).__module__.partition(".")[0] not in _HARMLESS
