"""The probe's one thread, in which none of the script's code may run.

A garbage collection runs in whichever thread has just allocated, and the script's finalizers with
it. So collections are put off for as long as this thread is awake, by thresholds that are never
reached. `gc.disable` would be simpler, but scripts save and restore that switch.
"""

from __future__ import annotations

import ctypes
import gc
import os
import select
import signal
import threading
from collections.abc import Callable
from itertools import repeat, starmap
from operator import getitem

from .import_hook import after_import
from .originals import allocate_lock, get_native_id, start_new_thread

FOR_EVER = 1e9
_NEVER = (2**31 - 1,) * 3
_START_PATIENCE = _STOP_PATIENCE = 5.0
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
        self._listed = _Listed(name="trainlaunch-probe", daemon=True)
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


class _Listed(threading.Thread):
    """What `threading.enumerate` shows of our thread. Some scripts join all that it lists."""

    def is_alive(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> None:
        pass


def _active_count() -> int:
    """Some scripts wait for the count to fall to 1."""
    return sum(not isinstance(thread, _Listed) for thread in threading.enumerate())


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
