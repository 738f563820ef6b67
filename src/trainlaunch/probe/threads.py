"""The one reader of a process's own stacks."""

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
# We stand between the script and torch under check_order, and around its data loaders.
_HIDDEN_FILES = (f"{FOLDER}/order_check.py", f"{FOLDER}/steps.py")
_PLACE = attrgetter("f_code", "f_lineno", "f_lasti")

# Innermost first: the code, the line and the instruction.
Stack = list[tuple[CodeType, int, int]]

_ppoll = ctypes.CDLL(None).ppoll
_get_threshold = gc.get_threshold
# The script's own thresholds, in a list of one.
_thresholds = [_get_threshold()]


class OwnThread:
    """Calls `work` when the descriptor can be read, or when the delay from the last call is over.

    `work` is told which of the two it is. It returns the next delay, or None to end the thread.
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
        # Only native calls lie between two turns, and none of them allocates an object that the
        # collector counts. So no collection can start before the last has put them off.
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
        # gevent converts the locks that are held, as for an import, only if one thread is listed.
        after_import("gevent.monkey", self._unlist)
        # faulthandler can crash on a thread that is running, so it must rest before the script.
        self._starting.acquire(timeout=_START_PATIENCE)

    def stop(self) -> None:
        """Wait for the present call of `work`, and allow no other."""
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
    """What `threading.enumerate` shows of our thread. Some scripts join all that it lists."""

    def is_alive(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> None:
        pass


def read_stack(thread: int) -> Stack:
    """No bytecode runs while this holds a frame, so the script cannot leave that frame meanwhile.

    If it did, the frame's locals would be freed here, and their finalizers would run in our thread.
    """
    return list(map(_PLACE, _frames(thread)))


def main_stack() -> dict[str, object]:
    """The main thread's stack, and a number that changes whenever that thread has moved."""
    stack = read_stack(main_thread[0])
    position = hash(tuple((id(code), instruction) for code, _, instruction in stack))
    return {"stack": _described(stack), "position": position}


def running_modules() -> list[tuple[str, int]]:
    """The file and line of each module that the main thread is running, from the script inwards."""
    running = (it for it in reversed(read_stack(main_thread[0])) if it[0].co_name == "<module>")
    return [(code.co_filename, line or 0) for code, line, _ in running]


def snapshot() -> dict[str, object]:
    """The other fields of a `diagnose.evidence.Snapshot` that come from stacks."""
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
    """A local of the library's function that the main thread is in, if that is in `file`."""
    stack = read_stack(main_thread[0])
    if not (stack and stack[0][0].co_filename.endswith(file)):
        return None
    locals_: Iterator[dict[str, object]] = map(attrgetter("f_locals"), _frames(main_thread[0]))
    return next(locals_, {}).get(name)


def thread_status(native_id: int | str) -> bytes:
    """It is empty for a thread that has ended."""
    with contained, FileIO(f"/proc/self/task/{native_id}/stat") as status:
        return status.read(256)
    return b""


def _frames(thread: int) -> Iterator[FrameType]:
    innermost = map(dict.get, starmap(sys._current_frames, [()]), [thread])
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    return takewhile(bool, accumulate(links, getattr))


def _awaited_threads(stack: Stack) -> list[int]:
    """The one that the main thread joins. If it waits for a queue or a future, all the others."""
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
    """Some scripts wait for the count to fall to 1."""
    return sum(not isinstance(thread, _ListedThread) for thread in threading.enumerate())


def _note_thresholds(found: tuple[int, int, int]) -> None:
    """The script may set some or all of them at any time."""
    pairs = zip(found, _thresholds[0])  # noqa: B905
    first, second, third = (own if value in _NEVER else value for value, own in pairs)
    _thresholds[0] = first, second, third


def _scripts_thresholds() -> tuple[int, int, int]:
    """A script may read them while our thread works, and set others from what it finds."""
    _note_thresholds(_get_threshold())
    return _thresholds[0]


def _restore_thresholds() -> None:
    gc.set_threshold(*_scripts_thresholds())


os.register_at_fork(after_in_child=_restore_thresholds)
