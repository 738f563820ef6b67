"""Reads what one process's meter sends. `probe/meter.py` writes it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from trainlaunch.diagnose.tracebacks import Frame
from trainlaunch.diagnose.training import INPUT
from trainlaunch.metrics.samples import SYNC, WAIT, fetching, kind_of, place_of

# Dynamo's name for the rest of a function, after a break in its graph.
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")
# More than the samples of any step.
_MOMENTS_IN_A_STEP = 2**20


class Sample(NamedTuple):
    # The same number in all ranks that were sampled at this moment of this step.
    moment: int
    # A sample that came late stands for several.
    weight: int
    # Empty for a data-loader worker that is idle.
    kind: str
    place: str


@dataclass(frozen=True)
class ReportedStep:
    """One step, or several that are quick. It reaches from the end of the one before."""

    count: int
    # By the host's monotonic clock.
    end: float
    input: float = 0.0
    collection: float = 0.0
    # It has fetched batches that were not for training.
    has_evaluated: bool = False
    samples: tuple[Sample, ...] = ()


class Feed:
    def __init__(self, code: str, source: Callable[[Frame], str]) -> None:
        self.basis = ""
        # The count has begun anew with the latest step, as an optimizer has replaced the batches.
        self.has_restarted = False
        self._code = code
        self._source = source
        self._frames: dict[int, Frame] = {}
        # The meter's sums at the last step: steps, input, collection and evaluations.
        self._sums = [0, 0, 0, 0]
        self._read_stack = lru_cache(4096)(self._read_stack_anew)

    def samples(self, message: Mapping[str, Any], *, in_worker: bool = False) -> list[Sample]:
        for number, file, line, function in message.get("frames", ()):
            self._frames[number] = Frame(str(file), int(line), _RESUMED.sub(r"\1", function))
        samples = []
        for step, index, weight, waits, numbers in message["samples"]:
            kind, place = self._read_stack(tuple(numbers), in_worker)
            if waits > 0:
                kind = WAIT
            elif waits == 0 and kind == WAIT:  # It only issues a call to NCCL.
                kind = SYNC
            samples.append(Sample(step * _MOMENTS_IN_A_STEP + index, weight, kind, place))
        return samples

    def step(self, message: Mapping[str, Any]) -> ReportedStep | None:
        samples = self.samples(message)
        if "steps" not in message:
            return None
        self.basis, count, end, *sums = message["steps"]
        self.has_restarted = count <= self._sums[0]
        before, self._sums = self._sums, [count, *sums]
        new, waited, collected, evaluations = (
            a - b for a, b in zip(self._sums, before, strict=True)
        )
        new = count if self.has_restarted else new
        return ReportedStep(
            new, end / 1e6, waited / 1e6, collected / 1e6, evaluations > 0, tuple(samples)
        )

    def _read_stack_anew(self, numbers: tuple[int, ...], in_worker: bool) -> tuple[str, str]:
        stack = [self._frames[number] for number in reversed(numbers) if number in self._frames]
        if in_worker:
            own = fetching(stack)
            return INPUT if own else "", place_of(own, self._code)
        return kind_of(stack, self._source), place_of(stack, self._code)
