"""Adds up the samples of all ranks, to find the lines that take most of a step."""

from collections import Counter
from collections.abc import Sequence

from trainlaunch.metrics.reports import Window
from trainlaunch.metrics.samples import SYNC, WAIT
from trainlaunch.record.format import COMPUTE, Line

# A sample counts half as much after this many seconds, so that the shares follow a long job.
_HALF_LIFE = 120.0
_MOST_KEPT, _MOST_SHOWN = 200, 6
_FEWEST_SAMPLES, _LEAST_SHARE = 10, 0.02


class BusiestLines:
    def __init__(self) -> None:
        # The keys are those of `Window.lines`.
        self._weights: dict[str, float] = {}
        self._total = self._time = 0.0
        self._samples = 0

    def add(self, windows: Sequence[Window], now: float) -> None:
        if not (samples := sum(window.samples for window in windows)):
            return
        fading, self._time = 0.5 ** ((now - self._time) / _HALF_LIFE), now
        new = Counter({f"{WAIT} ": sum(window.waiting for window in windows)})
        for window in windows:
            for key, count in window.lines.items():
                # Such a line may wait for a GPU or do the work itself. A sample cannot tell which.
                kind, _, place = key.partition(" ")
                new[f"{COMPUTE} {place}" if kind == SYNC else key] += count
        weights = {
            key: fading * self._weights.get(key, 0) + new[key] for key in {*self._weights, *new}
        }
        self._weights = dict(sorted(weights.items(), key=lambda it: (-it[1], it[0]))[:_MOST_KEPT])
        self._total = fading * self._total + samples
        self._samples += samples

    def lines(self) -> tuple[Line, ...]:
        if self._samples < _FEWEST_SAMPLES:
            return ()
        lines = []
        for key, weight in self._weights.items():
            kind, _, place = key.partition(" ")
            if (place or kind == WAIT) and weight >= _LEAST_SHARE * self._total:
                lines.append(Line(place, kind, round(weight / self._total, 3)))
        return tuple(lines[:_MOST_SHOWN])
