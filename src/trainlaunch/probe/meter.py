"""Sends a rank's steps, its step number and samples of its stack to the supervisor's `metrics`.

The training never waits for the supervisor. If the link is full, the steps are sent later, and
their samples are dropped.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from functools import partial
from itertools import accumulate, count
from types import CodeType

from . import recorder, threads
from .isolation import (
    CLOCK_MONOTONIC,
    allocate_lock,
    clock_gettime_ns,
    contained,
    get_ident,
    get_native_id,
    now,
)
from .link import Link
from .step_number import StepNumber

# A step is one of these two things. `record.format` uses the same words.
UPDATES, BATCHES = "optimizer", "batches"
# These are the seconds between samples. Waking a thread takes about 0.1 ms, so the samples are most
# of what the probe costs.
INTERVAL, _WORKERS_INTERVAL = 0.07, 0.2
_GOLDEN = 0.6180339887
# Quick steps are sent together after this many seconds. Only a script's first steps go one by one.
_SEND_AFTER, _SENT_SINGLY = 0.02, 200
_IDLE = 1.0
_MOST_SAMPLES, _MOST_FRAMES = 2000, 50_000
# Python's switch interval of 5 ms would hide any shorter run of bytecode from the samples. So after
# a sample has had to wait for the GIL, we shorten the interval for this many samples.
_USUAL_SWITCH, _SHORT_SWITCH, _SHORT_FOR = 0.005, 0.001, 100
# Finding out the back end costs as much as a sample, so it is done once in this many samples.
_RECHECK = 64
_AUTOGRAD = "/torch/autograd/"


class Meter:
    """The training thread calls `step`, and the probe's own thread calls `sample`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._sending = allocate_lock()
        self._thread, self._native_id = get_ident(), get_native_id()
        self._basis, self._count, self._sent = "", 0, 0
        self._number: StepNumber | None = None
        self._has_updated = self._follows_nccl = self._has_shortened = False
        # These are the times at which the latest step ended and a message was last sent.
        self._ended = self._sent_at = now()
        self._durations: deque[float] = deque(maxlen=5)
        # These count the seconds of waiting for input, and the steps that included evaluation.
        self._input, self._evaluations = 0.0, 0
        self._collector: list[deque[int]] = []
        self._collected = 0
        self._samples: deque[tuple[int, int, int, int, threads.Stack]] = deque(maxlen=_MOST_SAMPLES)
        self._due, self._samples_planned, self._short_for = 0.0, 0, 0
        # The supervisor knows these frames by number. We keep their code alive, so that its id is
        # not reused.
        self._frames: dict[tuple[int, int], tuple[int, CodeType]] = {}
        self._numbers = count()

    def step(self, basis: str, waited: float, has_evaluated: bool, number: StepNumber) -> None:
        end, self._number = now(), number
        self._collector = self._collector or _time_collector()
        if self._thread != get_ident():
            self._thread, self._native_id = get_ident(), get_native_id()
        if basis == UPDATES and not self._has_updated:  # Earlier batches were not training.
            self._has_updated, self._count, self._sent = True, 0, 0
        if self._count:
            self._durations.append(end - self._ended)
        self._basis, self._ended = basis, end
        self._count += 1
        self._input += waited
        self._evaluations += has_evaluated
        if end - self._sent_at >= _SEND_AFTER or self._count <= _SENT_SINGLY:
            self.flush()

    def flush(self, patience: float = 0.0) -> None:
        if self._sending.locked():
            return
        with self._sending:
            new: dict[tuple[int, int], tuple[int, CodeType]] = {}
            taken = (self._samples.popleft() for _ in range(len(self._samples)))
            samples = [(*facts, self._numbered(stack, new)) for *facts, stack in taken]
            message: dict[str, object] = {"samples": samples}
            if new:
                unsent = new.items()
                message["frames"] = [
                    (n, c.co_filename, at, c.co_name) for (_, at), (n, c) in unsent
                ]
            steps, self._sent_at = self._count, now()
            if steps > self._sent:
                # Times are sent in whole microseconds, as floats are slow to print.
                times = int(self._ended * 1e6), int(self._input * 1e6), self._collection_time()
                message["steps"] = self._basis, steps, *times, self._evaluations
            if self._number:
                message["range"] = self._number.report(steps, is_last=patience > 0)
            if self._link.send(message, patience):
                self._frames.update(new)
                self._sent = steps

    def sample(self, *, in_worker: bool) -> float:
        """Take a sample if one is due, and give the seconds until the next."""
        time, interval = now(), _WORKERS_INTERVAL if in_worker else INTERVAL
        if self._due and time >= self._due:
            stack, late = threads.read_stack(self._thread), time - self._due
            # A late sample also stands for the samples that were missed.
            weight = 1 + int(late / interval)
            place = int(max(0, self._due - self._ended) / INTERVAL)
            waits = -1 if in_worker else self._is_waiting(stack)
            self._samples.append((self._count, place, weight, waits, stack))
            if not in_worker:
                self._set_switch_interval(is_late=late > _SHORT_SWITCH)
        if (in_worker or self._count > self._sent) and time - self._sent_at > _IDLE:
            self.flush()
        if time >= self._due:
            self._samples_planned += 1
            usual = sorted(self._durations or [0.0])[len(self._durations) // 2]
            in_step = next_sample(time, self._count, self._ended, usual)
            self._due = in_step or time + interval * (0.5 + self._samples_planned * _GOLDEN % 1)
        return self._due - now()

    def _is_waiting(self, stack: threads.Stack) -> int:
        """Say whether the rank waits for other ranks: 1 or 0, or -1 to let the stack decide."""
        with contained:
            if self._samples_planned % _RECHECK == 1:
                self._follows_nccl = recorder.follows_nccl()
            # NCCL's calls return at once, and any later line may wait for them.
            if self._follows_nccl:
                return int(recorder.nccl_is_pending())
            # In a backward pass, the thread sleeps only while DDP waits for the gradients.
            if stack and _AUTOGRAD in stack[0][0].co_filename:
                return int(b") S " in threads.thread_status(self._native_id))
        return -1

    def _set_switch_interval(self, *, is_late: bool) -> None:
        self._short_for = _SHORT_FOR if is_late else max(0, self._short_for - 1)
        if self._short_for and sys.getswitchinterval() == _USUAL_SWITCH:
            self._has_shortened = True
            sys.setswitchinterval(_SHORT_SWITCH)
        elif self._has_shortened and not self._short_for:
            self._has_shortened = False
            if sys.getswitchinterval() == _SHORT_SWITCH:  # Otherwise the script has set its own.
                sys.setswitchinterval(_USUAL_SWITCH)

    def _numbered(
        self, stack: threads.Stack, new: dict[tuple[int, int], tuple[int, CodeType]]
    ) -> list[int]:
        """Turn a stack into frame numbers, and add the frames that were never sent to `new`."""
        numbers = []
        for code, line, _ in stack:
            key = id(code), line or 0
            if not (known := self._frames.get(key) or new.get(key)):
                if len(self._frames) >= _MOST_FRAMES:
                    continue
                known = new[key] = next(self._numbers), code
            numbers.append(known[0])
        return numbers

    def _collection_time(self) -> int:
        """Return the microseconds that garbage collections have taken so far."""
        began, ended = self._collector
        # The difference is negative while a collection is under way.
        self._collected = max(self._collected, (ended[0] - began[0]) // 1000)
        return self._collected


def next_sample(time: float, step: int, start: float, usual: float) -> float | None:
    """Say when to sample next, in or after the step that began at `start`, or None for any time.

    A step's samples begin at an offset that follows from its number alone. So they cover the parts
    of a step evenly, and all ranks are sampled at the same moments.
    """
    if usual < INTERVAL / 8:
        return None
    offset = step * _GOLDEN % 1 * INTERVAL
    # Keep the next sample well ahead, even if this one came early.
    offset += max(0, (time + INTERVAL / 8 - start - offset) // INTERVAL + 1) * INTERVAL
    # Move on to the next step if the sample would fall after this one's usual end. A step that is
    # already overdue goes on being sampled.
    while offset >= usual and time < start + usual:
        step, start = step + 1, start + usual
        offset = step * _GOLDEN % 1 * INTERVAL
    return start + offset


def _time_collector() -> list[deque[int]]:
    """Keep two running sums: of the times at which collections began, and at which they ended.

    The callback is made of built-in functions alone. In one written in Python, a signal handler of
    the script's could run, and the collector would swallow its exception.
    """
    clock = partial(clock_gettime_ns, CLOCK_MONOTONIC)
    sums = {phase: deque([0], maxlen=1) for phase in ("start", "stop")}
    ticks = {
        phase: property(partial(next, map(last.append, accumulate(iter(clock, 0)))))
        for phase, last in sums.items()
    }
    # The collector passes the phase and one more argument, which `getattr` takes as its default.
    gc.callbacks.insert(0, partial(getattr, type("Ticks", (), ticks)()))
    return list(sums.values())
