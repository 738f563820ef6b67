"""Clocks and threads as Python provides them, taken before gevent or a mock can replace them."""

import os
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from time import CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, clock_gettime_ns, sleep

__all__ = [
    "CLOCK_MONOTONIC",
    "allocate_lock",
    "clock_gettime_ns",
    "get_ident",
    "get_native_id",
    "main_thread",
    "now",
    "sleep",
    "start_new_thread",
    "wall_time",
]

# Under gevent, `threading.main_thread` has the id of a greenlet.
main_thread = [get_ident()]
os.register_at_fork(after_in_child=lambda: main_thread.__setitem__(0, get_ident()))


def now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


def wall_time() -> float:
    return clock_gettime(CLOCK_REALTIME)
