"""Follows each rank of a host through an attempt, and sums them up for the leader."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.diagnose.training import COMPUTE, GC, INPUT, IO, UPDATES
from trainlaunch.pace.attention import BRIEFLY, CLOSELY, Attention
from trainlaunch.pace.delays import Delays
from trainlaunch.pace.feed import Stride
from trainlaunch.pace.ledger import Ledger, Settled
from trainlaunch.pace.reports import WORKER, Pace, Profile, RankPace, Spent, Totals
from trainlaunch.pace.spots import WAIT
from trainlaunch.pace.steady import OWN, Steady

MOST_PLACES = 12
# Fewer batches or rounds of collectives than this are no training.
_FEWEST_WITHOUT_UPDATES = 8
_STARVED_FOR = 30


class Tracker:
    """One rank."""

    def __init__(self, rank: int, basis: str) -> None:
        self.rank = rank
        self.basis = basis
        self.steps = 0
        # The leader has found a stall since the last step.
        self.is_stalled = False
        self._ledger = Ledger()
        self._steady = Steady()
        self._delays = Delays()
        self._attention = Attention()
        self._latest: deque[Settled] = deque(maxlen=2 * _STARVED_FOR)
        # Where its data-loader workers were at each look at them.
        self._workers: deque[list[str]] = deque(maxlen=100)

    @property
    def is_training(self) -> bool:
        return self.steps >= (1 if self.basis == UPDATES else _FEWEST_WITHOUT_UPDATES)

    def add(self, stride: Stride) -> tuple[int, float]:
        """Give how many of the next steps are to be sampled, and at which interval."""
        stride, self.is_stalled = replace(stride, stalled=self.is_stalled), False
        self.steps += stride.steps
        attention, steady = self._attention, self._steady
        if steady.is_odd(stride):
            attention.attend(BRIEFLY)
        for step in self._ledger.add(stride):
            self._latest.append(step)
            self._delays.add(step, steady, self.rank)
            look = step.stride.look
            if step.excess:
                attention.note_long_step(step.excess / (step.usual or step.excess))
            elif look and steady.add(step.stride, look):
                attention.attend(CLOSELY)
                self._workers = deque(list(self._workers)[-len(steady) :], self._workers.maxlen)
        return attention.after(stride, self._ledger.usual)

    def note_workers(self, places: list[str]) -> None:
        self._workers.append(places)

    def totals(self, now: float) -> Totals:
        spots, ledger = self._steady.spots(), self._ledger
        ledger.other_input = sum(s for spot, s in spots.items() if spot.is_other_input)
        sums, quiet = ledger.sums(), now - ledger.last.end if ledger.last else 0.0
        totals = Totals(basis=self.basis, quiet=quiet, is_stalled=self.is_stalled, **vars(sums))
        return replace(totals, varied=self._delays.varied)

    def pace(self) -> RankPace:
        steady, delays = self._steady, self._delays
        return RankPace(
            self.rank,
            len(steady),
            steady.mean(OWN),
            steady.mean(WAIT),
            steady.spread(OWN),
            self._starved(),
            delays.long_steps,
            len(delays.own),
            delays.are_regular,
            delays.share(self._ledger.usual),
            delays.seconds,
            delays.longest(1),
            delays.longest(4),
        )

    def profile(self) -> Profile:
        steady, places = self._steady, defaultdict[tuple[str, str, bool], float](float)
        for spot, seconds in steady.spots().items():
            places[spot.kind, spot.place, spot.awaits_worker] += seconds
        spent = [Spent(kind, at, seconds, flag) for (kind, at, flag), seconds in places.items()]
        kinds = {INPUT: steady.mean(INPUT) + self._ledger.other_input, GC: steady.mean(GC)}
        kinds[IO] = steady.mean(IO)
        kinds[COMPUTE] = steady.mean(OWN) - sum(kinds.values())
        looks = Counter(at for places in self._workers for at in places)
        step = steady.step / (len(self._workers) or 1)
        in_workers = [Spent(WORKER, at, count * step) for at, count in looks.most_common(4)]
        spent.sort(key=lambda it: -it.seconds)
        largest = (*spent[:MOST_PLACES], *in_workers)
        spreads = {kind: steady.spread(kind) for kind in (INPUT, GC, IO)}
        return Profile(self.rank, kinds, largest, self._delays.worst(), spreads)

    def _starved(self) -> float:
        latest = [step for step in self._latest if not step.stride.stalled]
        if len(latest) < _STARVED_FOR:
            return 0.0
        # Without the longest wait, which may be an epoch's start.
        latest.remove(max(latest, key=lambda step: step.stride.input))
        waited = sum(s.stride.input + self._ledger.other_input * s.stride.steps for s in latest)
        return waited / (sum(s.stride.seconds - s.excess + s.explained for s in latest) or 1)


def host_pace(attempt: int, trackers: Sequence[Tracker], now: float) -> Pace | None:
    best = [t for t in trackers if t.basis == UPDATES] or trackers
    # Of processes with one number, such as those of a sweep, the one that has come furthest.
    by_rank = {t.rank: t for t in sorted(best, key=lambda t: t.steps) if t.is_training}
    if not by_rank:
        return None
    all_totals = [by_rank[rank].totals(now) for rank in sorted(by_rank)]
    totals = replace(
        max(all_totals, key=lambda it: it.steps),
        input=max(it.input for it in all_totals),
        explained=max(it.explained for it in all_totals),
        varied=max(it.varied for it in all_totals),
    )
    ranks = [by_rank[rank].pace() for rank in sorted(by_rank)]
    telling = {
        max(ranks, key=lambda it: it.own).rank,
        min(ranks, key=lambda it: it.own).rank,
        *(it.rank for it in [max(ranks, key=lambda it: it.delay_share)] if it.delays),
    }
    return Pace(attempt, totals, tuple(ranks), tuple(by_rank[r].profile() for r in sorted(telling)))
