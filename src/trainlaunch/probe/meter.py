"""Sends a rank's steps, its step number and samples of its stack to the supervisor's `metrics`.

The training never waits for the supervisor. If the link is full, the steps are sent later, and
their samples are dropped.
"""

from __future__ import annotations

import gc
import os
import sys
from collections import deque
from functools import partial
from io import FileIO
from itertools import accumulate, count, islice
from types import CodeType
from typing import Any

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
from .settling import SETTLED_AFTER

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

# A rarely used parameter has a lower step number, so we take the highest of this many.
_MOST_PARAMETERS = 64
# The checksum covers this many parameters.
_SUMMED = 8
_MOST_OPTIMIZERS, _MOST_DEVICE_READINGS = 64, 16
# The count of written bytes is read after each of the first steps, and later once in `_EVERY`.
_FIRST_STEPS, _EVERY = 200, 50
_TRAINERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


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


class _UpdateCounter:
    """The step number of one optimizer, and how many updates we have seen it make."""

    def __init__(self, state: int) -> None:
        self.state = state
        self.number: int | None = None
        self.updates = 0


class StepNumber:
    """Finds out from the optimizer's own state at which step a script began, and where it is now.

    The state is read when it is new or has been loaded, and updates are counted from there, so a
    running loop never waits for a device. If the state does not show that a restart has resumed,
    the other signs are a checksum of the weights and whether the rank has written any file.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._counters: dict[tuple[int, int], _UpdateCounter] = {}
        self._device_readings = 0
        self._steps = 0
        # `_offset` is the optimizer's step number minus our count. `_first` is the number that the
        # script began from.
        self._offset: int | None = None
        self._first: int | None = None
        self._step_has_number = False
        self._trainer = ""
        self._written: int | None = None
        self._has_written = False
        self._checksum = ""

    @property
    def latest(self) -> int:
        """The optimizer's step number or, if it has none, our count."""
        return (self._offset or 0) + self._steps

    def before_update(self, optimizer: Any, parameter: int) -> None:
        """`parameter` tells apart the groups that DeepSpeed steps one by one."""
        key, state = (id(optimizer), parameter), id(vars(optimizer).get("state"))
        counter = self._counters.get(key)
        if not counter or counter.state != state:  # `load_state_dict` replaces the state.
            if len(self._counters) >= _MOST_OPTIMIZERS:
                self._counters.clear()
            counter = self._counters[key] = _UpdateCounter(state)
        if counter.updates < 2:
            counter.number = None
            with contained:
                counter.number = self._read(optimizer)

    def after_update(self, optimizer: Any, parameter: int) -> None:
        """Count an update. A step takes its number from the first optimizer that has one."""
        if not (counter := self._counters.get((id(optimizer), parameter))):
            return
        counter.updates += 1
        if counter.updates <= 2 and not _numbers_in(optimizer):
            counter.number = None
        if counter.number is None:
            return
        counter.number += 1
        if not self._step_has_number:
            self._step_has_number, offset = True, counter.number - self._steps
            if self._steps <= SETTLED_AFTER and offset != self._offset:
                self._first = counter.number - 1
            self._offset = offset

    def begin_step(self, optimizer: Any) -> None:
        self._steps += 1
        self._step_has_number = False
        if self._steps <= SETTLED_AFTER:
            self._trainer = _calling_trainer()
        if self._steps == SETTLED_AFTER and not self._first and _is_restart():
            with contained:
                self._checksum = self._sum_weights(optimizer)

    def report(self, count: int, *, is_last: bool) -> tuple[int | None, int | None, bool, str, str]:
        """Give the fields of a `diagnose.cause.StepRange` that follow `steps`, and the trainer.

        `count` is the meter's count of steps, which may be a count of batches.
        """
        is_due = is_last or count <= _FIRST_STEPS or count % _EVERY == 0
        if is_due and not (self._first or self._has_written):
            written = _bytes_written()
            self._has_written = written is None or self._written not in (None, written)
            self._written = written
        last = None if self._offset is None else self._offset + self._steps
        return self._first, last, self._has_written, self._checksum, self._trainer

    def _sum_weights(self, optimizer: Any) -> str:
        """Sum a few plain parameters. Summing a sharded one would take a collective."""
        weights = optimizer.param_groups[0]["params"][:_SUMMED]
        is_plain = all(type(it) is self._torch.nn.Parameter for it in weights)
        if not (is_plain and self._may_read(weights)):
            return ""
        return repr([it.detach().sum().item() for it in weights])

    def _may_read(self, values: list[Any]) -> bool:
        """Say whether these are safe to read. On a lazy device such as XLA's, reading compiles."""
        devices = {value.device.type for value in values if hasattr(value, "device")} - {"cpu"}
        if not devices:
            return True
        self._device_readings += 1
        is_allowed = devices == {"cuda"} and self._device_readings <= _MOST_DEVICE_READINGS
        return is_allowed and not self._torch.cuda.is_current_stream_capturing()

    def _read(self, optimizer: Any) -> int | None:
        numbers = _numbers_in(optimizer)
        return max(map(int, numbers), default=0) if self._may_read(numbers) else None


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


def _numbers_in(optimizer: Any) -> list[Any]:
    """List the step numbers, which torch keeps by parameter, and Apex and DeepSpeed by group."""
    state = vars(optimizer).get("state")
    states = islice(state.values(), _MOST_PARAMETERS) if isinstance(state, dict) else ()
    places = (*states, *vars(optimizer).get("param_groups", ()))
    return [place["step"] for place in places if isinstance(place, dict) and "step" in place]


def _is_restart() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def _calling_trainer() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _TRAINERS:
        frame = frame.f_back
    return _TRAINERS[frame.f_globals["__name__"]] if frame else ""


def _bytes_written() -> int | None:
    """Count the bytes written to files by this process and by the children that it has reaped."""
    with contained, FileIO("/proc/self/io") as counters:
        return int(counters.read(512).partition(b"\nwrite_bytes:")[2].split()[0])
    return None
