"""A host's memory over the job, in a bounded number of points that keep its peaks."""

from trainlaunch.diagnose.training import Memory

_MOST_POINTS = 200


class Peaks:
    def __init__(self) -> None:
        self._total = 0
        self._seconds_each = 1.0
        # By their place in time: when the last reading was, and the highest.
        self._points: dict[int, tuple[float, int]] = {}

    def add(self, now: float, used: int, total: int) -> None:
        self._total = total
        self._keep(now, used)
        while len(self._points) > _MOST_POINTS:
            points, self._points = self._points, {}
            self._seconds_each *= 2
            for point in points.values():
                self._keep(*point)

    def memory(self) -> Memory:
        points = self._points.values()
        return Memory(self._total, tuple(t for t, _ in points), tuple(used for _, used in points))

    def _keep(self, now: float, used: int) -> None:
        index = int(now / self._seconds_each)
        self._points[index] = now, max(used, self._points.get(index, (now, 0))[1])
