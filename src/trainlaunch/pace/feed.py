"""Reads what a rank's meter sends, as strides. `inrank/meter.py` writes it."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from trainlaunch.diagnose.tracebacks import Frame
from trainlaunch.diagnose.training import COMPUTE, GC
from trainlaunch.pace.spots import BACKWARD, WAIT, Spot, Stack, spot_of

_MOST_SAMPLES = 2000
_FEWEST_SAMPLES = 3
# Dynamo's name for the rest of a function, after a break in its graph.
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")


@dataclass(frozen=True)
class Look:
    """Where the seconds of a sampled stride went."""

    wait: float
    own: dict[Spot, float]


@dataclass(frozen=True)
class Stride:
    """One step, or several that are quick. It reaches from the end of the one before."""

    steps: int
    # By the host's monotonic clock. A script's first step may have no beginning that we know.
    start: float | None
    end: float
    input: float = 0.0
    gc: float = 0.0
    look: Look | None = None
    stalled: bool = False
    # It has fetched batches that were not for training.
    has_evaluated: bool = False

    @property
    def seconds(self) -> float:
        return 0.0 if self.start is None else max(0.0, self.end - self.start)

    @property
    def has_chore(self) -> bool:
        return self.has_evaluated or bool(self.look and any(s.is_chore for s in self.look.own))


@dataclass(frozen=True)
class _Sample:
    time: float
    # The training thread's CPU time and the process's time in the collector, so far.
    cpu: float
    gc: float
    # Whether a collective is pending, or None without NCCL.
    pending: bool | None
    spot: Spot


class Feed:
    """Of one process."""

    def __init__(self, code: str, source: Callable[[Frame], str]) -> None:
        self.basis = ""
        self.count = 0
        # At which its samples were ordered.
        self.interval = 0.0
        self._code = code
        self._source = source
        self._frames: dict[int, Frame] = {}
        self._generators: set[int] = set()
        self._anchor = Stack()
        self._ended: float | None = None
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._before: _Sample | None = None
        self._spot = lru_cache(4096)(self._find_spot)

    def read(self, line: list[Any]) -> Stride | None:
        match line:
            case ["sample", time, cpu, gc, pending, stack]:
                in_nccl, spot = None if pending < 0 else bool(pending), self._spot(tuple(stack))
                self._samples.append(_Sample(time / 1e6, cpu / 1e6, gc / 1e6, in_nccl, spot))
            case ["stride", count, end, waited, gc, has_evaluated] if count > self.count:
                stride = Stride(count - self.count, self._ended, end / 1e6, waited / 1e6, gc / 1e6)
                self.count, self._ended = count, stride.end
                return replace(stride, look=self._look(stride), has_evaluated=bool(has_evaluated))
            case ["frame", number, file, line, function, is_generator]:
                self._frames[number] = Frame(str(file), int(line), _RESUMED.sub(r"\1", function))
                self._generators |= {number} if is_generator else set()
            case ["anchor", stack]:
                self._anchor = self._stack(stack)
                self._spot.cache_clear()
            case ["basis", basis, began]:
                self.basis, self.count, self._ended = basis, 0, float(began) or None
        return None

    def _stack(self, numbers: Sequence[int]) -> Stack:
        known = [number for number in reversed(numbers) if number in self._frames]
        generators = (self._frames[number] for number in self._generators.intersection(known))
        return Stack(tuple(self._frames[number] for number in known), frozenset(generators))

    def _find_spot(self, numbers: tuple[int, ...]) -> Spot:
        return spot_of(self._stack(numbers), self._anchor, self._code, self._source)

    def _look(self, stride: Stride) -> Look | None:
        samples, start = [], stride.start or stride.end
        while self._samples and self._samples[0].time <= stride.end:
            samples.append(self._samples.popleft())
        samples = [sample for sample in samples if sample.time > start]
        before, self._before = self._before, samples[-1] if samples else None
        if len(samples) < _FEWEST_SAMPLES:
            return None
        first, slack = samples[0], max(2 * self.interval, stride.seconds / 10)
        if before and start - before.time < slack:
            samples.insert(0, before)
        elif first.time - start < slack:
            samples.insert(0, replace(first, time=first.time - self.interval))
        else:
            return None  # The order came late.
        return _weigh(samples, stride.seconds)


def _weigh(samples: Sequence[_Sample], seconds: float) -> Look:
    """Each sample stands for the time since the one before, as it may have waited for the GIL."""
    wait, own = 0.0, defaultdict[Spot, float](float)
    spans = list(pairwise(samples))
    loads = [(now.cpu - was.cpu) / max(now.time - was.time, 1e-6) for was, now in spans]
    scale = seconds / max(samples[-1].time - samples[0].time, 1e-6)
    for index, (was, now) in enumerate(spans):
        spot, weight = now.spot, now.time - was.time
        collected = min(max(0, now.gc - was.gc), weight)
        if collected > weight / 10:
            own[Spot(GC, spot.place, spot.site, spot.is_chore)] += collected * scale
            weight -= collected
        waiting = float(spot.kind == WAIT)
        if now.pending is not None:  # NCCL's calls return at once, and any line may wait for them.
            waiting = float(now.pending)
        elif spot.kind == BACKWARD:
            around = loads[index : index + 2]
            waiting = min(max(1 - sum(around) / len(around), 0), 1)
        wait += weight * scale * waiting
        if waiting < 1:
            spot = replace(spot, kind=COMPUTE) if spot.kind in (WAIT, BACKWARD) else spot
            own[spot] += weight * scale * (1 - waiting)
    return Look(wait, dict(own))
