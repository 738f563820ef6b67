"""The one rule for a hang: there is no progress, and no rank is busy."""

from enum import IntEnum

from trainlaunch.job.settings import Limits

# The gaps between steps set the limits only from this step on.
_FEWEST_STEPS = 20


class Stall(IntEnum):
    MOVING = 0
    # There is no progress, but a rank is busy.
    BUSY = 1
    # No rank is busy either, though not yet for as long as hang_timeout.
    STILL = 2
    # The host has been idle for `limits.end`, or for `limits.explain` if there is no end.
    STUCK = 3


class StallTimer:
    """Compares the time since a host's last progress with the limits."""

    def __init__(self, now: float) -> None:
        self.level = Stall.MOVING
        # This is the exceeded limit in seconds or, after a recovery, the stall's length.
        self.seconds = 0.0
        self._progressed = self._was_busy = now
        # Once a stall has passed a limit, this is the time of the last progress before it.
        self._stalled_since: float | None = None

    @property
    def has_stalled(self) -> bool:
        return self._stalled_since is not None

    @property
    def progressed_at(self) -> float:
        return self._progressed

    def note_progress(self, time: float) -> None:
        self._progressed = max(self._progressed, time)

    def note_busy(self, time: float) -> None:
        self._was_busy = time

    def due(self, limits: Limits) -> float:
        """Give the time at which the next limit will pass if nothing happens."""
        limit = limits.end if self.level >= Stall.STILL and limits.end else limits.explain
        return max(self._progressed, self._was_busy) + limit

    def judge(self, now: float, limits: Limits) -> bool:
        """Update the level. Return True if it has changed, or if the host has recovered."""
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
        # A host that has been idle for long is not called busy, as it will soon be called still.
        is_busy = idle < limits.explain / 2 or self.level is Stall.BUSY
        if is_busy and now - self._progressed >= limits.explain_busy:
            return Stall.BUSY, limits.explain_busy
        return Stall.MOVING, 0.0


class Cadence:
    """Finds the longest gap between a host's steps in one attempt, which sets the stall limits."""

    def __init__(self, earlier: "Cadence | None" = None) -> None:
        # The latest step ended at this time.
        self.latest = 0.0
        # Each rank's latest step ended at these.
        self.ends: dict[int, float] = {}
        # An earlier attempt's gaps still count, as its checkpoints and evaluations will come again.
        self._longest: float = earlier._longest if earlier else 0.0
        self._steps: dict[int, int] = {}

    @property
    def longest_gap(self) -> float | None:
        """The gap in seconds, or None while there are too few steps to tell."""
        return self._longest if max(self._steps.values(), default=0) >= _FEWEST_STEPS else None

    def add(self, rank: int, steps: int, end: float) -> None:
        """Note that a rank has made `steps` steps in all, the last of which ended at `end`."""
        self._longest = max(self._longest, end - self.ends.get(rank, end))
        self._steps[rank], self.ends[rank] = steps, end
        self.latest = max(self.latest, end)
