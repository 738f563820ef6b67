"""Reads a rank's own stacks, from a thread of ours."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

_FRAMES = 100
# We stand between the script and torch, under check_order and around its data loaders. And at
# times between it and its sockets.
_BETWEEN = ("inrank/order_check.py", "inrank/steps.py", "inrank/traffic.py")
_OURS, _AUTOGRAD = "/inrank/", "/torch/autograd/"
# If it collects garbage during `sys._current_frames` (CPython issue 106883).
_MAY_DEADLOCK = (3, 11) <= sys.version_info < (3, 11, 9)

# The kernel's ids of our threads other than the probe's.
own_threads: list[int] = []
# How many have been fetched, for training or not.
batches = [0]


def stack() -> list[dict[str, object]]:
    return _described(_main_frames())


def position() -> int:
    """The instruction at which the main thread stands, within its innermost function."""
    return next((frame.f_lasti for frame in _main_frames()), 0)


def handler() -> dict[str, object]:
    """The fields of a `diagnose.evidence.Snapshot` that tell of signal handlers."""
    function = signal.getsignal(signal.SIGTERM)
    code = getattr(getattr(function, "func", function), "__code__", None)
    return {
        "handler_file": code.co_filename if code else "",
        "catches_sigint": signal.getsignal(signal.SIGINT) is not signal.default_int_handler,
        "in_handler": any(frame.f_code is code for frame in _main_frames()),
    }


def given_group() -> object:
    """The group that was given to the function of torch.distributed that it is in, if any."""
    for frame in _main_frames()[:1]:
        if frame.f_code.co_filename.endswith("/distributed_c10d.py"):
            return frame.f_locals.get("group")
    return None


def insight(awaited: Any) -> dict[str, object]:
    """The fields of a `diagnose.activity.Insight`. `awaited` is `awaited.py`, loaded."""
    frames = _all_frames()
    # Our own would make a cycle, which keeps the script's frames and their tensors alive.
    del frames[threading.get_ident()]
    known = {it.ident: it for it in threading.enumerate() if it.ident in frames and it.native_id}
    everyones = {thread: _outward(frames[ident or 0]) for ident, thread in known.items()}
    threads, children = awaited.find(everyones)
    stacks = {_native_id(thread): everyones.get(thread, []) for thread in threads}
    # On CUDA the backward pass runs in torch's own threads, which `threading` does not know.
    foreign = [_outward(frame) for ident, frame in frames.items() if ident not in known]
    in_backward = any(it and _AUTOGRAD in it[0].f_code.co_filename for it in stacks.values())
    backward = [it for it in foreign if in_backward and _OURS not in it[-1].f_code.co_filename]
    places = (frame for it in (*stacks.values(), *backward) for frame in it)
    return {
        "strands": [{"thread": thread, "stack": _described(it)} for thread, it in stacks.items()],
        "awaited_children": children,
        "position": " ".join(f"{id(frame.f_code)}:{frame.f_lasti}" for frame in places),
        "python_threads": list(map(_native_id, everyones)),
        "monitors": list(map(_native_id, awaited.monitors(everyones))),
        "our_cpu": time.thread_time() + sum(map(_thread_time, own_threads)),
    }


def frame_of(thread: int) -> FrameType | None:
    return _all_frames().get(thread)


def _all_frames() -> dict[int, FrameType]:
    is_unsafe = _MAY_DEADLOCK and gc.isenabled()
    if is_unsafe:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if is_unsafe:
            gc.enable()


def _native_id(thread: threading.Thread) -> int:
    """After a fork, the main thread still has its parent's."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def _thread_time(native_id: int) -> float:
    with suppress(OSError):
        return time.clock_gettime(~native_id << 3 | 6)  # As pthread_getcpuclockid makes it.
    return 0.0


def _main_frames() -> list[FrameType]:
    return _outward(frame_of(threading.main_thread().ident or 0))


def _outward(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        if not frame.f_code.co_filename.endswith(_BETWEEN):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _described(frames: list[FrameType]) -> list[dict[str, object]]:
    return [
        {
            "file": frame.f_code.co_filename,
            "line": frame.f_lineno or 0,
            "function": frame.f_code.co_name,
            "qualified": getattr(frame.f_code, "co_qualname", ""),
        }
        for frame in reversed(frames[:_FRAMES])
    ]
