"""One rank's ordinary steps that were sampled, since their pattern last changed."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from trainlaunch.pace.feed import Look, Stride
from trainlaunch.pace.spots import Spot

_MOST = 100
# A change is at least this share of a step, and this many standard errors.
_CHANGE, _CHANGE_ERRORS = 0.03, 5
_FEWEST_AFTER_A_CHANGE = 3
# No spread counts as less than this share of a step, as a few samples may agree by chance.
_LEAST_SPREAD = 0.02


@dataclass(frozen=True)
class _Entry:
    """Seconds a step."""

    own: float
    wait: float
    stride: Stride
    look: Look


class Steady:
    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_MOST)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def own(self) -> float:
        return fmean([entry.own for entry in self._entries] or [0])

    @property
    def wait(self) -> float:
        return fmean([entry.wait for entry in self._entries] or [0])

    @property
    def error(self) -> float:
        spread = _spread([entry.own for entry in self._entries])
        return max(spread, _LEAST_SPREAD * (self.own + self.wait)) / math.sqrt(len(self) or 1)

    @property
    def input(self) -> float:
        return fmean([e.stride.input / e.stride.steps for e in self._entries] or [0])

    @property
    def gc(self) -> float:
        return fmean([e.stride.gc / e.stride.steps for e in self._entries] or [0])

    def spots(self) -> dict[Spot, float]:
        seconds = defaultdict[Spot, float](float)
        for entry in self._entries:
            for spot, spent in entry.look.own.items():
                seconds[spot] += spent / entry.stride.steps / len(self)
        return seconds

    def is_odd(self, stride: Stride) -> bool:
        """It may have waited for another rank than before, at the same pace."""
        if not (stride.look and self._entries):
            return False
        usual = max(3.5 * _spread([e.wait for e in self._entries]), 0.06 * (self.own + self.wait))
        return abs(stride.look.wait / stride.steps - self.wait) > usual

    def add(self, stride: Stride, look: Look) -> bool:
        """Say whether the pattern has changed."""
        entries, steps = self._entries, stride.steps
        entries.append(
            _Entry((stride.seconds - look.wait) / steps, look.wait / steps, stride, look)
        )
        step = self.own + self.wait
        series = [entry.own for entry in entries], [entry.wait for entry in entries]
        errors, index = max(_best_split(values, step) for values in series)
        for _ in range(index if errors > _CHANGE_ERRORS else 0):
            entries.popleft()
        return errors > _CHANGE_ERRORS


def _best_split(values: Sequence[float], step: float) -> tuple[float, int]:
    """Where the means before and after differ by the most standard errors, and by how many."""
    count, sums, squares = len(values), list(accumulate(values)), sum(v * v for v in values)
    best = 0.0, 0
    for before in range(1, count - _FEWEST_AFTER_A_CHANGE + 1):
        after = count - before
        early, late = sums[before - 1] / before, (sums[-1] - sums[before - 1]) / after
        if abs(late - early) > _CHANGE * step:
            variance = (squares - before * early**2 - after * late**2) / (count - 2)
            variance = max(variance, (_LEAST_SPREAD * step) ** 2)
            errors = abs(late - early) / math.sqrt(variance * (1 / before + 1 / after))
            best = max(best, (errors, before))
    return best


def _spread(values: Sequence[float]) -> float:
    mean = fmean(values or [0])
    return math.sqrt(sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1))
