"""Finds out from the optimizer's own state at which step a script began, and how far it has come.

The state is read when it is new or has been loaded, and the updates are counted from there. So a
running loop never waits for a device. Where the state does not show that a restart has resumed,
a checksum of the weights and the writing of files are the signs that are left.
"""

from __future__ import annotations

import os
import sys
from io import FileIO
from itertools import islice
from typing import Any

from .own_faults import contained

# The first step is final after this many. torch's checkpointing makes a step of its own before it
# loads, so the very first may be no part of the training.
SETTLED_AFTER = 3
# A rarely used parameter has a lower number, so the highest of this many counts.
_MOST_PARAMETERS = 64
# The checksum covers this many parameters.
_SUMMED = 8
_MOST_OPTIMIZERS, _MOST_DEVICE_READINGS = 64, 16
# Written bytes are looked up after each of the first steps, and later once in so many.
_FIRST_STEPS, _EVERY = 200, 50
_TRAINERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


class _Counter:
    """The updates of one optimizer, as its state has them."""

    def __init__(self, state: int) -> None:
        self.state = state
        self.number: int | None = None
        self.updates = 0


class StepNumber:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._counters: dict[tuple[int, int], _Counter] = {}
        self._device_readings = 0
        self._steps = 0
        # The optimizer's number less our count of steps, now and at the start.
        self._offset: int | None = None
        self._first: int | None = None
        self._step_has_number = False
        self._trainer = ""
        self._written: int | None = None
        self._has_written = False
        self._checksum = ""

    def before_update(self, optimizer: Any, parameter: int) -> None:
        """`parameter` tells apart the groups that DeepSpeed steps one by one."""
        key, state = (id(optimizer), parameter), id(vars(optimizer).get("state"))
        counter = self._counters.get(key)
        if not counter or counter.state != state:  # `load_state_dict` makes a new one.
            if len(self._counters) >= _MOST_OPTIMIZERS:
                self._counters.clear()
            counter = self._counters[key] = _Counter(state)
        if counter.updates < 2:
            counter.number = None
            with contained:
                counter.number = self._read(optimizer)

    def after_update(self, optimizer: Any, parameter: int) -> None:
        """The first optimizer of a step that has a number gives the step its own."""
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
        """The fields of a `diagnose.cause.StepRange` after its `steps`, and then the trainer.

        `count` is the meter's count of steps, which may be one of batches.
        """
        is_due = is_last or count <= _FIRST_STEPS or count % _EVERY == 0
        if is_due and not (self._first or self._has_written):
            written = _bytes_written()
            self._has_written = written is None or self._written not in (None, written)
            self._written = written
        last = None if self._offset is None else self._offset + self._steps
        return self._first, last, self._has_written, self._checksum, self._trainer

    def _sum_weights(self, optimizer: Any) -> str:
        """Of a few plain parameters. To sum a sharded one would take a collective."""
        weights = optimizer.param_groups[0]["params"][:_SUMMED]
        is_plain = all(type(it) is self._torch.nn.Parameter for it in weights)
        if not (is_plain and self._may_read(weights)):
            return ""
        return repr([it.detach().sum().item() for it in weights])

    def _may_read(self, values: list[Any]) -> bool:
        """On a lazy device such as XLA's, a reading would compile a graph."""
        devices = {value.device.type for value in values if hasattr(value, "device")} - {"cpu"}
        if not devices:
            return True
        self._device_readings += 1
        is_allowed = devices == {"cuda"} and self._device_readings <= _MOST_DEVICE_READINGS
        return is_allowed and not self._torch.cuda.is_current_stream_capturing()

    def _read(self, optimizer: Any) -> int | None:
        numbers = _numbers_in(optimizer)
        return max(map(int, numbers), default=0) if self._may_read(numbers) else None


def _numbers_in(optimizer: Any) -> list[Any]:
    """torch's optimizers keep one for each parameter. Apex's and DeepSpeed's may for each group."""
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
    """To files, by this process and the children that it has waited for."""
    with contained, FileIO("/proc/self/io") as counters:
        return int(counters.read(512).partition(b"\nwrite_bytes:")[2].split()[0])
    return None
