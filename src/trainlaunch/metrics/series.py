"""A figure over the whole job, in a bounded number of points that keep its peaks and its means."""

_MOST_POINTS = 200


class Series:
    def __init__(self) -> None:
        self._seconds_each = 1.0
        # By their place in time: when the last reading was, the highest, their sum and their count.
        self._points: dict[int, tuple[float, float, float, int]] = {}

    @property
    def times(self) -> tuple[float, ...]:
        return tuple(time for time, _, _, _ in self._points.values())

    @property
    def peaks(self) -> tuple[int, ...]:
        return tuple(int(peak) for _, peak, _, _ in self._points.values())

    @property
    def means(self) -> tuple[float, ...]:
        return tuple(round(summed / count, 3) for _, _, summed, count in self._points.values())

    def add(self, now: float, value: float) -> None:
        self._keep(now, value, value, 1)
        while len(self._points) > _MOST_POINTS:
            points, self._points = self._points, {}
            self._seconds_each *= 2
            for point in points.values():
                self._keep(*point)

    def _keep(self, now: float, peak: float, summed: float, count: int) -> None:
        index = int(now / self._seconds_each)
        _, old_peak, old_sum, old_count = self._points.get(index, (now, 0, 0, 0))
        self._points[index] = now, max(peak, old_peak), summed + old_sum, count + old_count
