"""Looks at a rank's training thread: its stack, its CPU time, and the time in the collector."""

from __future__ import annotations

import gc
import json
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from types import CodeType, FrameType

_MOST_FRAMES = 50_000
_GENERATOR = 0x20


class Sampler:
    """It writes the lines of `meter.py` that hold stacks."""

    def __init__(
        self, write: Callable[[str], None], frame_of: Callable[[int], FrameType | None]
    ) -> None:
        self._write, self._frame_of = write, frame_of
        self._numbers: dict[tuple[int, int], str] = {}
        self._codes: list[CodeType] = []  # So that their ids stay theirs.
        self._collected = 0
        self._began, self._ended = _time_collector()
        self._follow_this_thread()

    def collected(self) -> int:
        """Microseconds in the collector so far."""
        if (total := (self._ended[0] - self._began[0]) // 1000) > 0:  # Else one is under way.
            self._collected = total
        return self._collected

    def is_astray(self) -> bool:
        """It follows another thread than the caller's."""
        return threading.get_native_id() != self._native_id

    def anchor(self) -> None:
        """The calling thread is the one that trains, and this is where it steps."""
        self._follow_this_thread()
        self._write(f'["anchor",[{self._stack()}]]\n')

    def sample(self, now: float, pending: int) -> None:
        stack = self._stack()
        try:
            # The clock is as pthread_getcpuclockid makes it.
            cpu = time.clock_gettime_ns(~self._native_id << 3 | 6) // 1000
        except OSError:  # The thread has ended.
            return
        self._write(f'["sample",{int(now * 1e6)},{cpu},{self.collected()},{pending},[{stack}]]\n')

    def _follow_this_thread(self) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()

    def _stack(self) -> str:
        """Innermost first. A frame is spelled out only the first time."""
        numbers, stack, frame = self._numbers, [], self._frame_of(self._thread)
        while frame:
            stack.append(numbers.get((id(frame.f_code), frame.f_lasti)) or self._number(frame))
            frame = frame.f_back
        return ",".join(stack)

    def _number(self, frame: FrameType) -> str:
        if len(self._codes) >= _MOST_FRAMES:
            return "0"
        code, at, line = frame.f_code, frame.f_lasti, frame.f_lineno or 0
        self._codes.append(code)
        number, is_generator = len(self._codes), bool(code.co_flags & _GENERATOR)
        spelled = json.dumps(["frame", number, code.co_filename, line, code.co_name, is_generator])
        self._write(spelled + "\n")
        return self._numbers.setdefault((id(code), at), str(number))


def _time_collector() -> list[deque[int]]:
    """Keep the sum of the times at which collections have begun, and likewise ended.

    Only built-in functions take part. In a callback written in Python a signal's handler may run,
    and its SystemExit would be lost.
    """
    sums = {phase: deque([0], maxlen=1) for phase in ("start", "stop")}
    ticks = {
        phase: property(partial(next, map(last.append, accumulate(iter(time.monotonic_ns, 0)))))
        for phase, last in sums.items()
    }
    # It is called with the phase and one more argument, which `getattr` takes as a default.
    gc.callbacks.insert(0, partial(getattr, type("Ticks", (), ticks)()))
    return list(sums.values())
