"""Compares the ranks of all hosts: who keeps the others waiting, and with what.

In a synchronous job all ranks have the same step time. The slow one works for more of it than its
peers, and they wait for as much longer. No two clocks are compared.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_high, median_low

from trainlaunch.diagnose.training import INPUT, UNKNOWN, Starvation, Straggler
from trainlaunch.pace.reports import WORKER, Pace, Profile, RankPace, Spent
from trainlaunch.pace.tracker import MOST_PLACES

# To be named, a rank makes steps longer by this share, by these seconds, and beyond chance.
NOTICEABLE, _SHORTEST, _ERRORS = 0.05, 0.001, 4.5
_FEWEST_LOOKS, _FEWEST_DELAYS = 12, 5
# Its delays against those of its peers. And four are enough, if each is this share of a step.
_FAR_MORE, _FAR_LONGER, _LARGE = 4, 1.5, 0.75
# The lateness is at most this many times what the others wait longer, which shows more slowly.
_WAITED = 1.5
# Beside the worst, those that are nearly as slow.
_NEARLY, _MOST_NAMED = 0.6, 3
# The share of the lateness that a cause must explain, and a line.
_OF_CAUSE, _OF_PLACE = 0.4, 0.25
_STARVED = 0.2
_NOBODY = Profile(0, {})


@dataclass(frozen=True)
class _Suspect:
    host: str
    rank: RankPace
    slowdown: float
    now_and_then: bool


class Comparison:
    """Of the latest report of each host."""

    def __init__(self, paces: Mapping[str, Pace]) -> None:
        self._paces = paces
        everyone = [(host, rank) for host, pace in paces.items() for rank in pace.ranks]
        self._starved = [rank.starved for _, rank in everyone]
        self._ranks = [(host, rank) for host, rank in everyone if rank.looks >= _FEWEST_LOOKS]
        if 2 * len(self._ranks) <= len(everyone):  # After a change, most have yet to show it.
            self._ranks = []
        self._profiles = {
            (host, it.rank): it for host, pace in paces.items() for it in pace.profiles
        }
        ranks = [rank for _, rank in self._ranks] or [RankPace(0, 0, 0, 0, 0)]
        self._own = median_low(rank.own for rank in ranks)
        self._wait = median_high(rank.wait for rank in ranks)
        self._spread = median_high(rank.spread for rank in ranks)
        # The looks that the typical figures are worth. And among more ranks, chance goes further.
        self._looks = median_low(rank.looks for rank in ranks) * max(1, 2 * len(ranks) // 3)
        self._errors = _ERRORS + math.log10(len(ranks)) / 2
        self._long_steps = median_low(rank.long_steps for rank in ranks)
        self._delays = sum(rank.delays for rank in ranks)
        self._longest = sum(rank.longest for rank in ranks)

    def shares(self) -> Iterator[tuple[str, int, float]]:
        """How much longer than a typical rank each works, as a share of a step."""
        for host, rank in self._ranks if len(self._ranks) > 1 else ():
            delays = rank.delay_share if self._delays_tell(host, rank) else 0
            yield host, rank.rank, (rank.own - self._own) / (self._own or 1) + delays

    def has_recovered(self, straggler: Straggler) -> bool:
        return any(
            (host, rank.rank) == (straggler.host, straggler.rank)
            and max(self._steadily(rank), rank.delay_share) < NOTICEABLE / 2
            for host, rank in self._ranks
        )

    def stragglers(self) -> list[Straggler]:
        """The worst first, and one for a host."""
        suspects = sorted(self._suspects(), key=lambda it: -it.slowdown)
        worst: dict[str, _Suspect] = {}
        for suspect in suspects:
            if suspect.slowdown >= _NEARLY * suspects[0].slowdown and len(worst) < _MOST_NAMED:
                worst.setdefault(suspect.host, suspect)
        return [self._explain(suspect) for suspect in worst.values()]

    def starvation(self) -> Starvation | None:
        if not self._ranks or min(self._starved) < _STARVED:
            return None
        profile = self._typical_profile
        found = _worst_place(INPUT, profile, _NOBODY)
        share = round(median_low(self._starved), 3)
        return Starvation(share, *_whereabouts(found or profile.delay, profile, _NOBODY))

    def _suspects(self) -> Iterator[_Suspect]:
        for host, rank in self._ranks:
            if (host, rank.rank) not in self._profiles:  # Another of its host's is slower.
                continue
            steadily = self._steadily(rank)
            if steadily >= NOTICEABLE and self._is_beyond_chance(host, rank):
                yield _Suspect(host, rank, steadily, now_and_then=False)
            if rank.delay_share >= NOTICEABLE and self._delays_tell(host, rank):
                yield _Suspect(host, rank, rank.delay_share, now_and_then=True)

    def _is_beyond_chance(self, host: str, rank: RankPace) -> bool:
        """One kind of work, such as input, may show clearly what the noise of the rest blurs."""

        def errors(more: float, spread: float, typical: float) -> float:
            variance = (max(spread, typical) ** 2 + typical**2) / 2
            return more / (math.sqrt(variance / rank.looks + typical**2 / self._looks) or 1)

        lateness = self._lateness(rank)
        overall = errors(lateness, rank.spread, self._spread)
        if lateness < _SHORTEST or overall < self._errors / 2:
            return False
        profile, peer = self._profiles[host, rank.rank], self._typical_profile
        more = {kind: profile.kinds[kind] - peer.kinds[kind] for kind in peer.spreads}
        by_kind = (
            errors(seconds, profile.spreads[kind], peer.spreads[kind])
            for kind, seconds in more.items()
            if seconds >= _OF_CAUSE * lateness
        )
        return max([overall, *by_kind]) >= self._errors

    def _lateness(self, rank: RankPace) -> float:
        """One sign alone may only mean that a host has reported sooner, or trains by itself."""
        return min(rank.own - self._own, _WAITED * (self._wait - rank.wait))

    def _steadily(self, rank: RankPace) -> float:
        lateness = self._lateness(rank)
        return lateness / (rank.own + rank.wait - lateness or 1)

    def _delays_tell(self, host: str, rank: RankPace) -> bool:
        """The others have had long steps too, and have caused far fewer, or far shorter ones."""
        if not rank.fourth:
            return False
        own = [it for it in self._paces[host].ranks if it.looks >= _FEWEST_LOOKS]
        if len(own) == len(self._ranks):
            own = [rank]
        peers = len(self._ranks) - len(own)
        if not peers or self._long_steps < rank.delays / 2:
            return False
        theirs = (self._delays - sum(it.delays for it in own)) / peers
        their_longest = (self._longest - sum(it.longest for it in own)) / peers
        fewest = _FEWEST_DELAYS - (rank.are_regular or rank.fourth >= _LARGE * self._own)
        is_longer = rank.fourth >= _FAR_LONGER * their_longest
        return rank.delays >= fewest + (0 if is_longer else _FAR_MORE * theirs)

    def _explain(self, suspect: _Suspect) -> Straggler:
        pace, rank = self._paces[suspect.host], suspect.rank
        straggler = Straggler(rank.rank, suspect.host, UNKNOWN, "", round(suspect.slowdown, 3))
        slowdowns = [
            it.delay_share if suspect.now_and_then else self._steadily(it) for it in pace.ranks
        ]
        if len(slowdowns) > 1 and min(slowdowns) >= suspect.slowdown / 2:
            straggler = replace(straggler, ranks=tuple(it.rank for it in pace.ranks))
        profile = self._profiles[suspect.host, rank.rank]
        peer, found = self._typical_profile, profile.delay
        if suspect.now_and_then:
            cause = found.kind if found else UNKNOWN
        else:
            more = {kind: own - peer.kinds.get(kind, 0) for kind, own in profile.kinds.items()}
            cause, lateness = max(more, key=more.__getitem__), self._lateness(rank)
            if more[cause] < _OF_CAUSE * lateness:
                return straggler
            found = _worst_place(cause, profile, peer)
            found = found if found and found.seconds >= _OF_PLACE * lateness else None
        place, in_worker = _whereabouts(found, profile, peer)
        # Behind several workers, a slow one holds up only its own batches.
        now_and_then = suspect.now_and_then and not in_worker
        return replace(
            straggler, cause=cause, place=place, in_worker=in_worker, now_and_then=now_and_then
        )

    @cached_property
    def _typical_profile(self) -> Profile:
        known = (
            (abs(rank.own - self._own), profile)
            for host, rank in self._ranks
            if (profile := self._profiles.get((host, rank.rank)))
        )
        return min(known, key=lambda pair: pair[0], default=(0, _NOBODY))[1]


def _worst_place(kind: str, profile: Profile, peer: Profile) -> Spent | None:
    """Where it spends the most beyond its peer, with that difference as the seconds."""
    listed = [it.seconds for it in peer.places if it.kind != WORKER]
    unlisted = min(listed) if len(listed) == MOST_PLACES and kind != WORKER else 0
    theirs = {it.place: it.seconds for it in peer.places if it.kind == kind}
    more = (
        replace(it, seconds=it.seconds - theirs.get(it.place, unlisted))
        for it in profile.places
        if it.kind == kind
    )
    return max(more, key=lambda it: it.seconds, default=None)


def _whereabouts(found: Spent | None, profile: Profile, peer: Profile) -> tuple[str, bool]:
    if found and found.awaits_worker and (in_worker := _worst_place(WORKER, profile, peer)):
        return in_worker.place, True
    return found.place if found else "", False
