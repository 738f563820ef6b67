"""One rank's ordinary steps that were sampled, since their pattern last changed."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from trainlaunch.diagnose.training import GC, INPUT, IO
from trainlaunch.pace.feed import Look, Stride
from trainlaunch.pace.spots import WAIT, Spot

# All of a step that is no wait for other ranks.
OWN = "own"

_MOST = 100
# A change is at least this share of a step, and this many standard errors.
_CHANGE, _CHANGE_ERRORS = 0.03, 5
_FEWEST_AFTER_A_CHANGE = 3
# A few steps say little of their variance: at this many, it counts twice.
_DOUBT = 10
# One step is odd by this share of a step, and by this many times the spread.
_ODD, _ODD_SPREADS = 0.06, 3.5
# No spread counts as less than this share of a step, as a few samples may agree by chance.
_LEAST_SPREAD = 0.02


class Steady:
    """All figures are seconds a step."""

    def __init__(self) -> None:
        self._series: dict[str, deque[float]] = {
            name: deque() for name in (OWN, WAIT, INPUT, GC, IO)
        }
        self._looks: deque[dict[Spot, float]] = deque()
        # Over all looks: the seconds, and the number of looks that have it.
        self._spots: dict[Spot, tuple[float, int]] = {}

    def __len__(self) -> int:
        return len(self._looks)

    def mean(self, name: str) -> float:
        return sum(self._series[name]) / (len(self) or 1)

    @property
    def step(self) -> float:
        return self.mean(OWN) + self.mean(WAIT)

    def spread(self, name: str) -> float:
        return max(self._spread(name), _LEAST_SPREAD * self.step)

    def spots(self) -> dict[Spot, float]:
        return {spot: seconds / len(self) for spot, (seconds, _) in self._spots.items()}

    def is_odd(self, stride: Stride) -> bool:
        """The pace may be the same, with another rank to wait for or another cause."""
        if not (stride.look and self._looks):
            return False
        least = _ODD * self.step
        offs = {name: abs(it - self.mean(name)) for name, it in _parts(stride, stride.look).items()}
        return any(off > least and off > _ODD_SPREADS * self._spread(n) for n, off in offs.items())

    def add(self, stride: Stride, look: Look) -> bool:
        """Say whether the pattern has changed."""
        for name, seconds in _parts(stride, look).items():
            self._series[name].append(seconds)
        self._looks.append({spot: seconds / stride.steps for spot, seconds in look.own.items()})
        self._count(self._looks[-1], 1)
        step = self.step
        errors, index = max(_best_split(values, step) for values in self._series.values())
        for _ in range(index if errors > _CHANGE_ERRORS else len(self) - _MOST):
            self._count(self._looks.popleft(), -1)
            for values in self._series.values():
                values.popleft()
        return errors > _CHANGE_ERRORS

    def _count(self, look: dict[Spot, float], sign: int) -> None:
        for spot, seconds in look.items():
            before, looks = self._spots.pop(spot, (0.0, 0))
            if looks + sign:
                self._spots[spot] = before + sign * seconds, looks + sign

    def _spread(self, name: str) -> float:
        mean = self.mean(name)
        return math.sqrt(sum((it - mean) ** 2 for it in self._series[name]) / max(1, len(self) - 1))


def _parts(stride: Stride, look: Look) -> dict[str, float]:
    io = sum(seconds for spot, seconds in look.own.items() if spot.kind == IO)
    parts = {OWN: stride.seconds - look.wait, WAIT: look.wait, INPUT: stride.input, GC: stride.gc}
    return {name: seconds / stride.steps for name, seconds in (parts | {IO: io}).items()}


def _best_split(values: Sequence[float], step: float) -> tuple[float, int]:
    """Where the means before and after differ by the most standard errors, and by how many."""
    best = 0.0, 0
    if max(values) - min(values) <= _CHANGE * step:
        return best
    count, sums, squares = len(values), list(accumulate(values)), sum(v * v for v in values)
    for before in range(_FEWEST_AFTER_A_CHANGE, count - _FEWEST_AFTER_A_CHANGE + 1):
        after = count - before
        early, late = sums[before - 1] / before, (sums[-1] - sums[before - 1]) / after
        if abs(late - early) > _CHANGE * step:
            variance = (squares - before * early**2 - after * late**2) / (count - 2)
            variance = max(variance, (_LEAST_SPREAD * step) ** 2) * (1 + _DOUBT / count)
            errors = abs(late - early) / math.sqrt(variance * (1 / before + 1 / after))
            best = max(best, (errors, before))
    return best
