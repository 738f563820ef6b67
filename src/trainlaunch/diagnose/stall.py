"""The one rule for a hang: no progress, and no rank busy."""

from enum import IntEnum

from trainlaunch.job.settings import Limits


class Stall(IntEnum):
    MOVING = 0
    # There is no progress, but a rank is busy.
    BUSY = 1
    # No rank is busy either, though not yet for as long as hang_timeout.
    STILL = 2
    STUCK = 3


class StallTimer:
    """Of one host."""

    def __init__(self, now: float) -> None:
        self.level = Stall.MOVING
        # The limit that has passed. Or how long the stall has lasted, if it has just ended.
        self.seconds = 0.0
        self._progressed = self._was_busy = now
        # The last progress before the present stall, once that has passed a limit.
        self._stalled_since: float | None = None

    @property
    def has_stalled(self) -> bool:
        return self._stalled_since is not None

    def note_progress(self, time: float) -> None:
        self._progressed = max(self._progressed, time)

    def note_busy(self, time: float) -> None:
        self._was_busy = time

    def due(self, limits: Limits) -> float:
        """When the next limit would pass, if nothing happened."""
        limit = limits.end if self.level >= Stall.STILL and limits.end else limits.explain
        return max(self._progressed, self._was_busy) + limit

    def judge(self, now: float, limits: Limits) -> bool:
        """Say whether there is news: another level, or a recovery."""
        before, since = self.level, self._stalled_since
        if since is not None and self._progressed > since:
            self.level, self.seconds = Stall.MOVING, self._progressed - since
            self._stalled_since = None
            return True
        self.level, self.seconds = self._level(now, limits)
        if self.level:
            self._stalled_since = self._progressed
        return self.level != before

    def _level(self, now: float, limits: Limits) -> tuple[Stall, float]:
        idle = now - max(self._progressed, self._was_busy)
        if limits.end and idle >= limits.end:
            return Stall.STUCK, limits.end
        if idle >= limits.explain:
            return Stall.STILL if limits.end else Stall.STUCK, limits.explain
        # A host that has long been idle is about to pass the limit for that, which says more.
        is_busy = idle < limits.explain / 2 or self.level is Stall.BUSY
        if is_busy and now - self._progressed >= limits.explain_busy:
            return Stall.BUSY, limits.explain_busy
        return Stall.MOVING, 0.0


# JOINED: How regularly a host's ranks step, from which the limits for a stall follow.
_RHYTHM = 20


class Cadence:
    """Of one attempt."""

    def __init__(self, earlier: "Cadence | None" = None) -> None:
        # When the latest step ended.
        self.latest = 0.0
        # An earlier attempt's checkpoints and evaluations will come again.
        self._longest: float = earlier._longest if earlier else 0.0
        self._steps: dict[int, int] = {}
        self._ends: dict[int, float] = {}

    @property
    def longest_gap(self) -> float | None:
        """None before the 20th step."""
        return self._longest if max(self._steps.values(), default=0) >= _RHYTHM else None

    def add(self, rank: int, steps: int, end: float) -> None:
        """`steps` are the rank's so far."""
        self._longest = max(self._longest, end - self._ends.get(rank, end))
        self._steps[rank], self._ends[rank] = steps, end
        self.latest = max(self.latest, end)
