"""Tells one rank's ordinary steps from its long ones, and adds up its time."""

from collections import deque
from dataclasses import dataclass, replace
from statistics import median_low

from trainlaunch.pace.feed import Stride

# A step is compared with this many on each side. So a lasting change of pace is no pause.
_AROUND = 4
# It is long by this share of the usual, and by this many times the usual deviation.
_LONGER, _DEVIATIONS = 0.15, 7


@dataclass(frozen=True)
class Settled:
    stride: Stride
    # The rank's steps up to its end.
    number: int
    # Seconds. For an ordinary stride, the excess is 0.
    usual: float
    excess: float
    excess_input: float

    @property
    def explained(self) -> float:
        return min(self.excess, self.excess_input + self.stride.gc * (not self.stride.has_chore))


@dataclass(frozen=True)
class Sums:
    steps: int = 0
    span: float = 0.0
    input: float = 0.0
    excess: float = 0.0
    explained: float = 0.0
    stalled: float = 0.0

    def plus(self, step: Settled, other_input: float) -> "Sums":
        stride = step.stride
        stall = step.excess if stride.stalled else 0.0
        waited = stride.input - min(stall, step.excess_input) + other_input * stride.steps
        return Sums(
            self.steps + stride.steps,
            self.span + (step.usual if stride.start is None else stride.seconds),
            self.input + waited,
            self.excess + step.excess - stall,
            self.explained + (0 if stall else step.explained),
            self.stalled + stall,
        )


class Ledger:
    def __init__(self) -> None:
        # Seconds a step that samples show as input, though no DataLoader has counted them.
        self.other_input = 0.0
        self.last: Stride | None = None
        self._sums = Sums()
        self._recent: deque[Stride] = deque(maxlen=2 * _AROUND + 1)
        self._unsettled = 0
        self._deviations: deque[float] = deque([0.0], maxlen=40)

    @property
    def usual(self) -> float:
        """Seconds a step, lately."""
        return median_low([s.seconds / s.steps for s in self._recent if s.seconds] or [0.0])

    def add(self, stride: Stride) -> list[Settled]:
        """Give the strides that can be judged now."""
        if self.last:  # It may be the first of a new process.
            stride = replace(stride, start=self.last.end)
        self.last = stride
        self._recent.append(stride)
        self._unsettled += 1
        settled = []
        while self._unsettled > _AROUND and len(self._recent) == self._recent.maxlen:
            step = self._judge(self._recent[-self._unsettled], self._sums)
            self._unsettled -= 1
            self._sums = self._sums.plus(step, self.other_input)
            self._deviations.append(abs(step.stride.seconds - step.usual) / step.stride.steps)
            settled.append(step)
        return settled

    def sums(self) -> Sums:
        """The latest strides are judged for now."""
        sums = self._sums
        for stride in list(self._recent)[len(self._recent) - self._unsettled :]:
            sums = sums.plus(self._judge(stride, sums), self.other_input)
        return sums

    def _judge(self, stride: Stride, sums: Sums) -> Settled:
        usual = self.usual * stride.steps
        deviation = median_low(self._deviations)
        if len(self._deviations) < len(self._recent):
            deviation = median_low(abs(s.seconds / s.steps - self.usual) for s in self._recent)
        excess = stride.seconds - usual
        if excess <= max(_LONGER * usual, _DEVIATIONS * deviation * stride.steps):
            return Settled(stride, sums.steps + stride.steps, usual, 0.0, 0.0)
        waited = stride.input - median_low(s.input / s.steps for s in self._recent) * stride.steps
        return Settled(
            stride, sums.steps + stride.steps, usual, excess, min(max(0, waited), excess)
        )
