"""Finds out from the optimizer's own state at which step a script began, and where it is now."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from io import FileIO
from itertools import chain, islice
from typing import Any

from .isolation import contained
from .settling import SETTLED_AFTER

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


class _UpdateCounter:
    """The step number of one optimizer, and how many updates we have seen it make."""

    def __init__(self, optimizer: Any) -> None:
        self.number: int | None = None
        self.updates = 0
        self.remember(optimizer)

    def remember(self, optimizer: Any) -> None:
        # To hold the whole state would keep its memory in use. But Python reuses the ids of freed
        # objects, so we also hold the small object that is the step number.
        self._state = id(vars(optimizer).get("state"))
        self.number_object = next(_numbers_in(optimizer), None)

    def is_unchanged(self, optimizer: Any) -> bool:
        """Say whether the state is as the last update left it, and not loaded, cleared or new."""
        is_same = self._state == id(vars(optimizer).get("state"))
        return is_same and self.number_object is next(_numbers_in(optimizer), None)


class StepNumber:
    """Reads the state when it is new or has been loaded, and counts updates from there.

    So a running loop never waits for a device. If the state does not show that a restart has
    resumed, the other signs are a checksum of the weights and whether the rank has written a file.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._counters: dict[tuple[type, int, int], _UpdateCounter] = {}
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
        key = _key(optimizer, parameter)
        counter = self._counters.get(key)
        if not counter or not counter.is_unchanged(optimizer):
            if len(self._counters) >= _MOST_OPTIMIZERS:
                self._counters.clear()
            counter = self._counters[key] = _UpdateCounter(optimizer)
        if counter.updates < 2:
            counter.number = None
            with contained:
                counter.number = self._read(optimizer)

    def after_update(self, optimizer: Any, parameter: int) -> None:
        """Count an update. A step takes its number from the first optimizer that has one."""
        if not (counter := self._counters.get(_key(optimizer, parameter))):
            return
        counter.updates += 1
        counter.remember(optimizer)
        if counter.updates <= 2 and counter.number_object is None:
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
        numbers = list(_numbers_in(optimizer))
        return max(map(int, numbers), default=0) if self._may_read(numbers) else None


def _key(optimizer: Any, parameter: int) -> tuple[type, int, int]:
    """`parameter` tells apart the groups that DeepSpeed steps one by one.

    The type tells a new Adam from a freed SGD with the same id, as neither has a step number yet.
    """
    return type(optimizer), id(optimizer), parameter


def _numbers_in(optimizer: Any) -> Iterator[Any]:
    """Yield the step numbers, which torch keeps by parameter, and Apex and DeepSpeed by group."""
    state = vars(optimizer).get("state")
    states = islice(state.values(), _MOST_PARAMETERS) if isinstance(state, dict) else ()
    for place in chain(states, vars(optimizer).get("param_groups", ())):
        if isinstance(place, dict) and "step" in place:
            yield place["step"]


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
