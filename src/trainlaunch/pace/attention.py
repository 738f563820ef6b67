"""Decides which of a rank's steps are sampled. To sample all of them would cost too much."""

from collections import deque
from statistics import median_low

from trainlaunch.pace.feed import Stride

_GOLDEN = 0.6180339887
# With a whole number, the samples would fall on the same moments of each step.
_SAMPLES_IN_A_STEP = 9 + _GOLDEN
_SHORTEST_INTERVAL = 0.002
# At ease, one stride is sampled in this many seconds.
_AT_EASE = 0.8
# Strides that are all sampled: at the start, after a change, and after a long step.
CLOSELY, BRIEFLY = 60, 10
_AFTER_AN_EXCESS = 30
# Those come out of a store that refills slowly. Long steps leave a part of it for changes of pace.
_STORE, _REFILL, _RESERVE = 300.0, 0.04, 120
# The pace has changed when the deviations to one side, less a half each, add up to this.
_DRIFT = 5.0
# Of a step. Sampling itself changes the pace a little.
_LEAST_DEVIATION = 0.05


class Attention:
    """All ranks of a synchronous job have the same pace, so they attend to the same steps."""

    def __init__(self) -> None:
        self._store = _STORE
        self._closely = 0
        self._strides = 0
        self._paces: deque[float] = deque(maxlen=30)
        self._drifts = [0.0, 0.0]
        self.attend(CLOSELY)

    def attend(self, strides: int, *, reserve: int = 0) -> None:
        more = max(0, min(strides - self._closely, int(self._store - reserve)))
        self._store -= more
        self._closely += more

    def note_long_step(self, excess: float) -> None:
        """`excess` is in steps. The smaller it is, the sooner it must come again to matter."""
        self.attend(min(CLOSELY, round(_AFTER_AN_EXCESS * excess)), reserve=_RESERVE)

    def after(self, stride: Stride, usual: float) -> tuple[int, float]:
        """How many of the next steps are to be sampled, and at which interval."""
        self._strides += 1
        self._store = min(_STORE, self._store + _REFILL)
        self._closely = max(0, self._closely - 1)
        if stride.seconds and self._has_drifted(stride.seconds / stride.steps):
            self.attend(2 * BRIEFLY)
        seconds = usual * stride.steps
        is_due = self._strides * _GOLDEN % 1 < seconds / _AT_EASE
        strides = max(self._closely, is_due + (seconds >= _AT_EASE)) if seconds else 0
        return strides * stride.steps, max(_SHORTEST_INTERVAL, seconds / _SAMPLES_IN_A_STEP)

    def _has_drifted(self, pace: float) -> bool:
        usual = median_low(self._paces or [pace])
        spread = 1.5 * median_low([abs(other - usual) for other in self._paces] or [0])
        deviation = (pace - usual) / max(spread, _LEAST_DEVIATION * usual)
        deviation = min(max(deviation, -3), 3)  # One long step is no change of pace.
        self._paces.append(pace)
        up, down = self._drifts
        self._drifts = [max(0, up + deviation - 0.5), max(0, down - deviation - 0.5)]
        if has_drifted := max(self._drifts) > _DRIFT:
            self._drifts = [0, 0]
        return has_drifted
