"""One rank's long steps, and which of them it has caused itself."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import pairwise

from trainlaunch.diagnose.training import GC, INPUT, IO
from trainlaunch.pace.ledger import Settled
from trainlaunch.pace.reports import Spent
from trainlaunch.pace.spots import Spot
from trainlaunch.pace.steady import OWN, Steady

_MOST, _OLDEST = 100, 2000
# Its delays are over when this many of their usual gaps have passed without one.
_GAPS = 8
# A line of the training loop is a part of the step if it takes this share of ordinary ones.
_IN_STEP = 0.05
# Work that comes more often than this many steps, and keeps no schedule, is no checkpoint.
_OFTEN, _FEWEST_GAPS = 10, 3


@dataclass
class _Long:
    number: int
    excess: float
    # Whether we know if it was this rank's doing, and if so, where.
    is_known: bool
    delay: Spot | None = None
    # What rank 0 did between two steps. It may be a checkpoint or an evaluation.
    aside: Spot | None = None


class Delays:
    def __init__(self) -> None:
        # Seconds of the delays that the ledger cannot explain, over the whole attempt.
        self.seconds = 0.0
        self._long: deque[_Long] = deque(maxlen=_MOST)
        self._number = 0

    @property
    def long_steps(self) -> int:
        return len(self._long)

    @property
    def own(self) -> list[_Long]:
        return [step for step in self._long if step.delay]

    @property
    def are_regular(self) -> bool:
        """Chance does not keep time."""
        gaps = _gaps(self.own[-4:])
        return len(gaps) == 3 and len(set(gaps)) == 1 and gaps[0] > 1

    def add(self, step: Settled, steady: Steady, rank: int) -> None:
        self._number = step.number
        if step.excess and not step.stride.stalled:
            spot = _delay(step, steady)
            long = _Long(step.number, step.excess, bool(spot or step.stride.look), spot)
            self._long.append(long)
            if spot and rank == 0 and _is_between_steps(spot, steady):
                long.delay, long.aside = None, spot
                self._blame_erratic_io(spot)
            share = float(bool(long.delay)) if long.is_known else self._own_share()
            self.seconds += (step.excess - step.explained) * share
        if self._long and step.number - self._long[0].number > _OLDEST:
            self._long.popleft()
        if len(own := self.own) > 1 and self._since(own[-1]) > _GAPS * _gap(own):
            self._long.clear()

    def share(self, usual: float) -> float:
        if len(own := self.own) < 2 or not usual:
            return 0.0
        since = [step for step in self._long if step.number >= own[0].number]
        between = since[-1].number - own[0].number
        steps = between + max(self._since(since[-1]), between / (len(since) - 1))
        return sum(step.excess for step in since) * self._own_share() / (steps * usual)

    def worst(self) -> Spent | None:
        kinds, spots = defaultdict[str, float](float), defaultdict[Spot, float](float)
        for step in self._long:
            if step.delay:
                kinds[step.delay.kind] += step.excess
                spots[step.delay] += step.excess
        spot = max(spots, key=lambda s: (kinds[s.kind], bool(s.place), spots[s]), default=None)
        return Spent(spot.kind, spot.place, spots[spot], spot.awaits_worker) if spot else None

    def _blame_erratic_io(self, spot: Spot) -> None:
        alike = [step for step in self._long if step.aside and step.aside.site == spot.site]
        gaps = Counter(_gaps(alike))
        if spot.kind == IO and gaps.total() >= _FEWEST_GAPS and _gap(alike) < _OFTEN:
            # One by the clock may come a step sooner or later.
            is_erratic = max(gaps) - min(gaps) > 1 and 2 * max(gaps.values()) <= gaps.total()
            for step in alike if is_erratic else ():
                step.delay = step.aside

    def _since(self, step: _Long) -> int:
        return self._number - step.number

    def _own_share(self) -> float:
        first = next((step.number for step in self._long if step.delay), self._number)
        known = [step for step in self._long if step.is_known and step.number >= first]
        return sum(s.excess for s in known if s.delay) / (sum(s.excess for s in known) or 1)


def _gaps(steps: list[_Long]) -> list[int]:
    return [later.number - earlier.number for earlier, later in pairwise(steps)]


def _gap(own: list[_Long]) -> float:
    return (own[-1].number - own[0].number) / (len(own) - 1)


def _delay(step: Settled, steady: Steady) -> Spot | None:
    """Where this rank has spent a step's excess, unless it waited, saved or evaluated."""
    stride, half = step.stride, step.excess / 2
    usual = steady.spots()
    spent = stride.look.own if stride.look else {}
    more = {spot: seconds - usual.get(spot, 0) * stride.steps for spot, seconds in spent.items()}
    for kind, seconds in (
        (INPUT, step.excess_input),
        (GC, stride.gc - steady.mean(GC) * stride.steps),
    ):
        if seconds > half:
            alike = (spot for spot in more if spot.kind == kind)
            return max(alike, key=more.__getitem__, default=Spot(kind, ""))
    if not (more and len(steady)) or sum(spent.values()) - steady.mean(OWN) * stride.steps < half:
        return None
    spot = max(more, key=more.__getitem__)
    return None if spot.is_chore else spot


def _is_between_steps(spot: Spot, steady: Steady) -> bool:
    of_site = sum(seconds for other, seconds in steady.spots().items() if other.site == spot.site)
    is_timed = spot.kind == GC or (spot.kind == INPUT and not spot.is_other_input)
    return not is_timed and of_site <= _IN_STEP * steady.mean(OWN)
