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
