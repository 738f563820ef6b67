"""The probe's own thread, and the reading of the script's threads from there.

One rule shapes all of it: none of the script's code may run in our thread. A finalizer of the
script's would run there if we started a garbage collection, or dropped the last reference to a
frame.
"""

from __future__ import annotations

import ctypes
import gc
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from io import FileIO
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, getitem
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from .import_hook import after_import
from .isolation import (
    FOLDER,
    allocate_lock,
    contained,
    get_ident,
    get_native_id,
    main_thread,
    start_new_thread,
)
from .raised import describe_frame

FOR_EVER = 1e9
_NEVER = (2**31 - 1,) * 3
_START_PATIENCE = _STOP_PATIENCE = 5.0
_FRAMES, _THREADS = 100, 16
# These files have frames between the script and torch, which stacks leave out.
_HIDDEN_FILES = (f"{FOLDER}/order_check.py", f"{FOLDER}/steps.py")
_PLACE = attrgetter("f_code", "f_lineno", "f_lasti")

# Each frame is its code, its line and its instruction. The innermost frame comes first.
Stack = list[tuple[CodeType, int, int]]

_ppoll = ctypes.CDLL(None).ppoll
_get_threshold = gc.get_threshold
# This list's one item is the collector's thresholds, as the script has set them.
_thresholds = [_get_threshold()]


class OwnThread:
    """A thread that calls `work` whenever `fd` can be read or the delay is over.

    `work` is told whether `fd` can be read. It returns the next delay, or None to end the thread.

    A collection runs in whichever thread has just allocated. So while this thread is awake, it sets
    thresholds that are never reached. `gc.disable` would be simpler, but scripts save and restore
    that switch.
    """

    def __init__(self, fd: int, work: Callable[[bool], float | None], delay: float) -> None:
        self.is_running = True
        self._work = work
        self._watched = (ctypes.c_int * 2)(fd, select.POLLIN)
        self._timeout = (ctypes.c_long * 2)()
        self._set_delay(delay)
        self._working, self._starting = allocate_lock(), allocate_lock()
        self._listed = _ListedThread(name="trainlaunch-probe", daemon=True)
        self._starting.acquire()
        # Each item restores the script's thresholds, sleeps, and then puts collections off again.
        # All these calls are native and allocate nothing that the collector counts, so no
        # collection can start between waking and the last of them.
        self._turns = zip(  # noqa: B905 (A shell may start Python 3.9.)
            starmap(gc.set_threshold, map(getitem, repeat(_thresholds), repeat(0))),
            starmap(_ppoll, repeat((self._watched, 1, self._timeout, None))),
            iter(gc.isenabled, None),
            iter(gc.disable, 0),
            iter(_get_threshold, None),
            starmap(gc.set_threshold, repeat(_NEVER)),
        )
        # The thread inherits this mask, so no signal ever lands in it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _note_thresholds(_get_threshold())
            gc.set_threshold(*_NEVER)
            # A `threading.Thread` would be a greenlet under gevent, and run the script's profiler.
            ident = start_new_thread(self._run, ())
        except BaseException:
            _restore_thresholds()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        vars(self._listed)["_ident"] = ident
        vars(threading)["_active"][ident] = self._listed
        vars(threading)["active_count"] = _active_count
        vars(gc)["get_threshold"] = _scripts_thresholds
        # gevent converts the locks that are held, such as an import's, only if `threading` lists a
        # single thread.
        after_import("gevent.monkey", self._unlist)
        # faulthandler can crash on a running thread, so ours must be asleep before the script
        # starts.
        self._starting.acquire(timeout=_START_PATIENCE)

    def stop(self) -> None:
        """Wait for a running call of `work` to end, and allow no further one."""
        self.is_running = False
        if self._working.acquire(timeout=_STOP_PATIENCE):
            self._working.release()

    def _run(self) -> None:
        vars(self._listed)["_native_id"] = get_native_id()
        self._starting.release()
        for _, is_readable, was_enabled, _, thresholds, _ in self._turns:
            if was_enabled:
                gc.enable()
            _note_thresholds(thresholds)
            with self._working:
                delay = self._work(is_readable > 0) if self.is_running else None
            _note_thresholds(_get_threshold())
            if delay is None:
                break
            self._set_delay(delay)
        self.is_running = False
        self._unlist()
        _restore_thresholds()

    def _unlist(self, _: object = None) -> None:
        listed = vars(threading)["_active"]
        if listed.get(self._listed.ident) is self._listed:
            del listed[self._listed.ident]

    def _set_delay(self, seconds: float) -> None:
        self._timeout[0], self._timeout[1] = divmod(int(max(0, seconds) * 1e9), 10**9)


class _ListedThread(threading.Thread):
    """Stands for our thread in `threading.enumerate`. Some scripts join every thread listed."""

    def is_alive(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> None:
        pass


def read_stack(thread: int) -> Stack:
    """Read a thread's stack with native calls alone, so that the thread can't run meanwhile.

    If it left a frame that we hold, we would free the frame's locals and run their finalizers.
    """
    return list(map(_PLACE, _frames(thread)))


def main_stack() -> dict[str, object]:
    """Give the main thread's stack, and a number that changes whenever that thread has moved."""
    stack = read_stack(main_thread[0])
    position = hash(tuple((id(code), instruction) for code, _, instruction in stack))
    return {"stack": _described(stack), "position": position}


def running_modules() -> list[tuple[str, int]]:
    """List the file and line of each module that the main thread runs, from the script inwards."""
    running = (it for it in reversed(read_stack(main_thread[0])) if it[0].co_name == "<module>")
    return [(code.co_filename, line or 0) for code, line, _ in running]


def snapshot() -> dict[str, object]:
    """Give the fields of a `diagnose.evidence.Snapshot` about other threads and signal handlers."""
    stack = read_stack(main_thread[0])
    handler: Any = signal.getsignal(signal.SIGTERM)
    handler = handler.func if type(handler) is partial else handler
    code = (
        getattr(handler, "__code__", None) if type(handler) in (FunctionType, MethodType) else None
    )
    return {
        "threads": [_described(read_stack(thread)) for thread in _awaited_threads(stack)],
        "handler_file": code.co_filename if code else "",
        "catches_sigint": signal.getsignal(signal.SIGINT) is not signal.default_int_handler,
        "in_handler": any(running is code for running, _, _ in stack),
    }


def local_variable(file: str, name: str) -> object:
    """Read a local of the main thread's innermost function, if that function is in `file`."""
    stack = read_stack(main_thread[0])
    if not (stack and stack[0][0].co_filename.endswith(file)):
        return None
    locals_: Iterator[dict[str, object]] = map(attrgetter("f_locals"), _frames(main_thread[0]))
    return next(locals_, {}).get(name)


def thread_status(native_id: int | str) -> bytes:
    """Read the start of a thread's `stat` file. The result is empty if the thread has ended."""
    with contained, FileIO(f"/proc/self/task/{native_id}/stat") as status:
        return status.read(256)
    return b""


def _frames(thread: int) -> Iterator[FrameType]:
    """Iterate over a thread's frames, innermost first, without running any bytecode."""
    innermost = map(dict.get, starmap(sys._current_frames, [()]), [thread])
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    return takewhile(bool, accumulate(links, getattr))


def _awaited_threads(stack: Stack) -> list[int]:
    """List the thread that the main thread joins. If it waits for a queue or future, list all."""
    if not (stack and stack[0][0].co_filename == threading.__file__):
        return []
    if issubclass(type(joined := local_variable(threading.__file__, "self")), threading.Thread):
        return [vars(joined)["_ident"]]
    others = (
        it for it in list(vars(threading)["_active"]) if it not in (get_ident(), *main_thread)
    )
    return list(others)[-_THREADS:]


def _described(stack: Stack) -> list[dict[str, object]]:
    outermost_first = reversed(stack[:_FRAMES])
    return [
        describe_frame(code, line)
        for code, line, _ in outermost_first
        if code.co_filename not in _HIDDEN_FILES
    ]


def _active_count() -> int:
    """Count threads without ours, since some scripts wait for the count to fall to 1."""
    return sum(not isinstance(thread, _ListedThread) for thread in threading.enumerate())


def _note_thresholds(found: tuple[int, int, int]) -> None:
    """Remember each threshold that is not ours, as the script may set any of them at any time."""
    pairs = zip(found, _thresholds[0])  # noqa: B905
    first, second, third = (own if value in _NEVER else value for value, own in pairs)
    _thresholds[0] = first, second, third


def _scripts_thresholds() -> tuple[int, int, int]:
    """Replaces `gc.get_threshold`, so that the script never sees ours and builds on them."""
    _note_thresholds(_get_threshold())
    return _thresholds[0]


def _restore_thresholds() -> None:
    gc.set_threshold(*_scripts_thresholds())


os.register_at_fork(after_in_child=_restore_thresholds)
