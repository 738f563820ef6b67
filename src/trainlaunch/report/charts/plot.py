"""Axes and shapes that the charts share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# So few that their labels stay apart on a phone.
_MOST_INTERVALS = 5
# From how many seconds on each unit is used, its length, and its name.
_TIME_UNITS = ((4 * 86400, 86400, "d"), (3 * 3600, 3600, "h"), (180, 60, "min"), (1, 1, "s"))

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # Values and their labels.
    ticks: tuple[tuple[float, str], ...] = ()

    def at(self, value: float) -> float:
        """From 0 to 1. What lies beyond an end is put at that end."""
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis

    def line(self, points: Iterable[Point]) -> str:
        """An SVG path in a square of 1,000."""
        places = (f"{self.x.at(x) * 1000:.0f} {1000 - self.y.at(y) * 1000:.0f}" for x, y in points)
        return "M" + " ".join(places)

    def box(self, left: float, right: float, bottom: float, top: float) -> str:
        """At least one unit wide, so that a moment in a long job still shows."""
        right = max(right, left + (self.x.high - self.x.low) / 1000)
        return self.line(((left, bottom), (left, top), (right, top), (right, bottom))) + "z"


def axis(low: float, high: float, label: Callable[[float], str], unit: float = 1) -> Axis:
    """With ticks at round numbers of `unit`, which is what `label` is given."""
    least = (high - low) / unit / _MOST_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    numbers = range(math.ceil(low / unit / step), math.floor(high / unit / step + 1e-9) + 1)
    return Axis(low, high, tuple((n * step * unit, label(n * step)) for n in numbers))


def time_axis(seconds: float) -> Axis:
    seconds = max(seconds, 1e-5)
    unit, name = next(((u, n) for least, u, n in _TIME_UNITS if seconds >= least), (1e-3, "ms"))
    return axis(0, seconds, lambda value: f"{value:g} {name}" if value else "0", unit)
