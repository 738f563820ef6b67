"""One rank's long steps, and which of them it has caused itself."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace
from itertools import pairwise

from trainlaunch.diagnose.training import GC, INPUT, IO
from trainlaunch.pace.ledger import Settled
from trainlaunch.pace.reports import Spent
from trainlaunch.pace.spots import Spot
from trainlaunch.pace.steady import OWN, Steady

_MOST, _OLDEST = 100, 2000
# Its delays are over when this many of their usual gaps have passed without one, and these steps.
_GAPS, _QUIET = 8, 60
# A line of the training loop is a part of the step if it takes this share of ordinary ones.
_IN_STEP = 0.05
# Work that comes more often than this many steps, and keeps no schedule, is no checkpoint.
_OFTEN, _FEWEST_GAPS = 10, 3
_FEWEST_VARIED = 2


@dataclass
class _Long:
    number: int
    excess: float
    # Whether we know if it was this rank's doing, and if so, where.
    is_known: bool
    delay: Spot | None = None
    # What rank 0 did between two steps. It may be a checkpoint or an evaluation.
    aside: Spot | None = None
    # The time went into a call that ordinary steps make too.
    is_in_step: bool = False


class Delays:
    def __init__(self) -> None:
        # Seconds of the delays that the ledger cannot explain, over the whole attempt.
        self.seconds = 0.0
        # Likewise of long steps that hold only more of the usual work, as with longer sequences.
        self.varied = 0.0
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

    def longest(self, place: int) -> float:
        """Of its own, counted from 1."""
        seconds = sorted((step.excess for step in self.own), reverse=True)
        return sum(seconds[place - 1 : place])

    def add(self, step: Settled, steady: Steady, rank: int) -> None:
        self._number = step.number
        if step.excess and not step.stride.stalled:
            long = _judge(step, steady, rank)
            self._long.append(long)
            if long.aside:
                self._blame_erratic_io(long.aside)
            unexplained = step.excess - step.explained
            self.seconds += unexplained * (bool(long.delay) if long.is_known else self._own_share())
            self.varied += unexplained * self._is_varied(long)
        if self._long and step.number - self._long[0].number > _OLDEST:
            self._long.popleft()
        if len(own := self.own) > 1 and self._since(own[-1]) > max(_GAPS * _gap(own), _QUIET):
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

    def _is_varied(self, long: _Long) -> bool:
        """One that was not sampled is taken to be like most of its size."""
        alike = [s for s in self._long if s.is_known and 1 / 3 < s.excess / long.excess < 3]
        count = sum(step.is_in_step for step in alike)
        return count >= _FEWEST_VARIED and (
            long.is_in_step if long.is_known else 2 * count > len(alike)
        )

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


def _judge(step: Settled, steady: Steady, rank: int) -> _Long:
    """Find where this rank has spent a step's excess, unless it waited or did a chore."""
    stride, half = step.stride, step.excess / 2
    long = _Long(step.number, step.excess, is_known=bool(stride.look) or stride.has_chore)
    usual = steady.spots()
    spent = stride.look.own if stride.look else {}
    more = {spot: seconds - usual.get(spot, 0) * stride.steps for spot, seconds in spent.items()}
    # Rank 0 may collect as a part of a chore, which only samples would show.
    may_blame_gc = not stride.has_chore and (rank or stride.look)
    collected = stride.gc - steady.mean(GC) * stride.steps if may_blame_gc else 0
    for kind, seconds in ((INPUT, step.excess_input), (GC, collected)):
        if seconds > half:
            alike = (spot for spot in more if spot.kind == kind)
            spot = max(alike, key=more.__getitem__, default=Spot(kind, ""))
            return replace(long, is_known=True, delay=spot)
    if not (more and len(steady)) or sum(spent.values()) - steady.mean(OWN) * stride.steps < half:
        return long
    spot = max(more, key=more.__getitem__)
    if spot.is_chore or stride.has_evaluated or (spot.kind == GC and stride.has_chore):
        return long
    of_site = sum(seconds for other, seconds in usual.items() if other.site == spot.site)
    if of_site > _IN_STEP * steady.mean(OWN):
        return replace(long, delay=spot, is_in_step=True)
    return replace(long, delay=spot) if rank else replace(long, aside=spot)
