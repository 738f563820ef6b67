"""Sends a rank's steps to the supervisor, and samples its training thread when that asks.

Each line is a JSON list: `pace/feed.py` reads them. The training never waits for the supervisor.
"""

from __future__ import annotations

import atexit
import gc
import json
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from types import CodeType, FrameType
from typing import Any

# Of `diagnose.training`, from the worst evidence to the best.
_BASES = ("", "collectives", "batches", "optimizer")
# Quicker steps are sent in strides of this many seconds, except for a script's first.
_STRIDE, _SENT_SINGLY = 0.02, 200
_IDLE = 0.5
# While we sample. With Python's 5 ms, a shorter run of bytecode would never be seen.
_SWITCH_INTERVAL = 0.001
# The longer a step takes, the less often it is sampled.
_SAMPLES_IN_A_LONG_STEP = 50
_MOST_UNSENT, _MOST_FRAMES, _DEEPEST = 20_000, 50_000, 300
_GENERATOR = 0x20


class _GarbageClock:
    """Times the collector with built-in functions alone.

    In a callback written in Python, a signal's handler may run, and its SystemExit would be lost.
    """

    def __init__(self) -> None:
        self._sums = {phase: deque([0], maxlen=1) for phase in ("start", "stop")}
        self._seconds = 0.0
        ticks = {
            phase: property(partial(next, map(last.append, accumulate(iter(time.monotonic_ns, 0)))))
            for phase, last in self._sums.items()
        }
        # Called with the phase and one more argument, which `getattr` takes as a default.
        gc.callbacks.append(partial(getattr, type("Ticks", (), ticks)()))

    def read(self) -> float:
        # Below zero while a finalizer runs.
        self._seconds = max(self._seconds, (self._sums["stop"][0] - self._sums["start"][0]) / 1e9)
        return self._seconds


class Meter:
    def __init__(self, connect: Callable[[], Any], load: Callable[[str], Any]) -> None:
        self.has_stepped = False
        self._load, self._inspector = load, load("inspector")
        self._pid = os.getpid()
        self._unsent: deque[str] = deque(maxlen=_MOST_UNSENT)
        self._rest = b""
        self._sending, self._in_torch = threading.Lock(), threading.Lock()
        self._numbers: dict[tuple[int, int], int] = {}
        self._codes: list[CodeType] = []  # So that their ids stay theirs.
        self._garbage = _GarbageClock()
        self._rhythm: Any = None
        self._follow_this_thread()
        # Steps so far, those of the stride under way, and where that began and stands.
        self._basis, self._count, self._in_stride = "", 0, 0
        self._began = self._ended = self._input = self._collected = 0.0
        # The supervisor's order: to sample at this interval, until this many steps have ended.
        self._interval, self._until = _IDLE, 0
        self._socket: socket.socket | None = None
        with suppress(OSError, RuntimeError):  # The probe says so, if it cannot connect either.
            self._link = connect()
            self._socket = socket.socket(fileno=self._link.fd)
            self._socket.setblocking(False)
            self._start()

    def follow_collectives(self, until: Callable[[], bool]) -> None:
        if not (self._basis or self._rhythm):
            self._rhythm = self._load("rhythm").Rhythm(self._inspector, until)

    def step(self, basis: str, end: float, waited: float, began: float, count: int = 1) -> None:
        """`waited` is for input. `began` counts for the first step only, and is 0 if unknown."""
        if not self._socket:
            return
        if basis != self._basis:
            if _BASES.index(basis) < _BASES.index(self._basis):
                return
            self._begin(basis, began)
        self._count += count
        self._in_stride += count
        self._input += waited
        self._ended = end
        if basis != "collectives" and self._count.bit_count() == 1:
            self._follow_this_thread()
            self._unsent.append(f'["anchor",{self._stack(sys._getframe())}]\n')
        if end - self._began >= _STRIDE or self._count <= _SENT_SINGLY:
            self._end_stride()
            self._send()

    def _start(self) -> None:
        os.register_at_fork(after_in_child=self._forsake)
        # multiprocessing's children run these, and no other exit functions.
        vars(threading).get("_threading_atexits", []).append(self._flush)
        atexit.register(self._retire)
        self._load("probe").start_thread(self._run)

    def _follow_this_thread(self) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()

    def _begin(self, basis: str, began: float) -> None:
        self._basis, self._count, self._in_stride, self._until = basis, 0, 0, 0
        self._began, self._input, self._collected = began, 0.0, self._garbage.read()
        self.has_stepped = basis != "collectives"
        self._rhythm = None if self.has_stepped else self._rhythm
        self._unsent.append(f'["basis","{basis}",{began}]\n')

    def _end_stride(self) -> None:
        collected = self._garbage.read()
        # In whole microseconds, as floats are slow to print.
        self._unsent.append(
            f'["stride",{self._count},{int(self._ended * 1e6)},{int(self._input * 1e6)},'
            f"{int((collected - self._collected) * 1e6)}]\n"
        )
        self._began, self._in_stride, self._input, self._collected = self._ended, 0, 0.0, collected

    def _send(self) -> None:
        link, unsent = self._socket, self._unsent
        if not (link and self._sending.acquire(blocking=False)):
            return
        try:
            if not self._rest:
                self._rest = "".join([unsent.popleft() for _ in range(len(unsent))]).encode()
            if self._rest and self._link.is_ours():
                self._rest = self._rest[link.send(self._rest, socket.MSG_NOSIGNAL) :]
        except (BlockingIOError, ConnectionError):
            pass  # It is full, or the supervisor has gone.
        finally:
            self._sending.release()

    def _flush(self) -> None:
        if self._socket and os.getpid() == self._pid:
            with suppress(Exception), self._in_torch:
                self._count_collectives(is_last=True)
            if self._in_stride:
                self._end_stride()
            self._send()
            self._send()

    def _retire(self) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        self._flush()
        if self._socket:
            self._in_torch.acquire(timeout=1)
            self._socket.detach()
            self._socket = None

    def _forsake(self) -> None:
        if self._socket:
            self._socket.detach()
            self._socket = None
            if self._link.is_ours():
                os.close(self._link.fd)

    def _stack(self, frame: FrameType | None) -> list[int]:
        """Innermost first. A frame is spelled out only the first time."""
        numbers = self._numbers
        stack: list[int] = []
        while frame and len(stack) < _DEEPEST:
            code = frame.f_code
            key = id(code), frame.f_lasti
            if key not in numbers and len(numbers) < _MOST_FRAMES:
                self._codes.append(code)
                number = len(self._codes)
                place = code.co_filename, frame.f_lineno or 0, code.co_name
                line = ["frame", number, *place, bool(code.co_flags & _GENERATOR)]
                self._unsent.append(json.dumps(line) + "\n")
                numbers[key] = number
            stack.append(numbers.get(key, 0))
            frame = frame.f_back
        return stack

    # The rest runs in our own thread.

    def _run(self) -> None:
        self._inspector.own_threads.append(threading.get_native_id())
        orders = select.poll()  # `select` cannot take so high a descriptor.
        orders.register(self._link.fd, select.POLLIN)
        with suppress(Exception):
            while self._socket and self._link.is_ours():
                if orders.poll(1000 * (self._rhythm.delay if self._rhythm else _IDLE)):
                    self._take_orders()
                    self._sample_as_ordered()
                    continue
                with self._in_torch:
                    self._count_collectives()
                if self._in_stride and time.monotonic() - self._ended > _IDLE / 2:
                    self._end_stride()
                self._send()

    def _take_orders(self) -> None:
        with suppress(BlockingIOError):
            if self._socket and self._link.is_ours():
                # At the link's end there is no last line, which ends this thread.
                until, interval = self._socket.recv(2**16).splitlines()[-1].split()
                self._until, self._interval = int(until), float(interval)

    def _sample_as_ordered(self) -> None:
        theirs = sys.getswitchinterval()
        sys.setswitchinterval(min(theirs, _SWITCH_INTERVAL))
        ours = sys.getswitchinterval()
        # Out of phase with the steps.
        due = time.monotonic() + self._interval * (self._count * 0.414 % 1)
        try:
            while self._socket and self._count < self._until:
                count = self._count
                time.sleep(max(0, due - time.monotonic()))
                now = self._sample()
                in_step = now - self._ended
                interval = max(self._interval, min(_IDLE, in_step / _SAMPLES_IN_A_LONG_STEP))
                due += interval * (1 + (now - due) // interval)
                if self._count != count and self._count + 2 >= self._until:
                    self._take_orders()
        finally:
            if sys.getswitchinterval() == ours:
                sys.setswitchinterval(theirs)

    def _sample(self) -> float:
        now, stack = time.monotonic(), self._stack(self._inspector.frame_of(self._thread))
        cpu = int(self._inspector.thread_time(self._native_id) * 1e6)
        collected = int(self._garbage.read() * 1e6)
        with self._in_torch:
            in_nccl = self._inspector.nccl_is_pending()
            self._unsent.append(
                f'["sample",{int(now * 1e6)},{cpu},{collected},{in_nccl},{stack}]\n'
            )
            self._count_collectives()
        if now - self._ended > 2 * self._interval * _SAMPLES_IN_A_LONG_STEP:
            self._send()
        return now

    def _count_collectives(self, *, is_last: bool = False) -> None:
        if rhythm := self._rhythm:
            for count, end in rhythm.poll(is_last=is_last):
                self.step("collectives", end, 0.0, 0.0, count)
            if rhythm.is_over:
                self._rhythm = None
