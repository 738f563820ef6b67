"""What the leader has found over the job. It says each thing once, and again when that changes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainlaunch.diagnose.training import (
    Lateness,
    Starvation,
    Straggler,
    recovery_line,
    starvation_line,
    straggler_line,
)
from trainlaunch.pace.lateness import Comparison

_MOST = 32
# Another cause, another size or a recovery must hold for this many steps before it is news.
_HOLDS_FOR = 20
# Another size is this many times the old one, and this much more.
_TIMES, _MORE = 1.5, 0.1


@dataclass
class _Standing:
    said: Straggler
    # Its place among all that were named.
    number: int
    # The last step at which it had not recovered, and the first since which it differs from `said`.
    slow_at: int
    differs_since: int | None = None


class Findings:
    def __init__(self) -> None:
        self.starvation: Starvation | None = None
        self._said_starved = 0.0
        self._named: dict[int, Straggler] = {}
        self._count = 0
        # By host.
        self._standing: dict[str, _Standing] = {}
        # By host and rank: the steps that it was compared in, and its lateness summed over them.
        self._lateness = defaultdict[str, dict[int, tuple[int, float]]](dict)
        self._steps = 0

    @property
    def stragglers(self) -> tuple[Straggler, ...]:
        return tuple(self._named.values())

    @property
    def lateness(self) -> tuple[Lateness, ...]:
        return tuple(
            Lateness(host, tuple(ranks), tuple(round(sum / n, 4) for n, sum in ranks.values()))
            for host, ranks in self._lateness.items()
        )

    def review(self, comparison: Comparison, steps: int) -> Iterator[str]:
        """Give the lines for the log. `steps` are the job's so far."""
        new, self._steps = steps - self._steps, steps
        for host, rank, share in comparison.shares() if new > 0 else ():
            count, summed = self._lateness[host].get(rank, (0, 0.0))
            self._lateness[host][rank] = count + new, summed + new * share
        found = comparison.stragglers()
        for host, standing in list(self._standing.items()):
            if not comparison.has_recovered(standing.said):
                standing.slow_at = steps
            elif steps - standing.slow_at >= _HOLDS_FOR:
                del self._standing[host]
                if not found:
                    yield recovery_line(standing.said)
        for straggler in found:
            yield from self._note(replace(straggler, named_at=steps, last_seen_at=steps))
        if starvation := comparison.starvation():
            self.starvation = starvation
            if _is_other_size(starvation.share, self._said_starved):
                self._said_starved = starvation.share
                yield starvation_line(starvation)

    def begin_attempt(self) -> None:
        self._standing = {}

    def _note(self, found: Straggler) -> Iterator[str]:
        standing = self._standing.get(found.host)
        said = standing.said if standing else None
        if standing and said and {found.rank, *found.ranks} & {said.rank, *said.ranks}:
            is_alike = (found.cause, found.ranks) == (said.cause, said.ranks)
            if is_alike and not _is_other_size(found.slowdown, said.slowdown):
                standing.differs_since = None
                better = replace(found, place=found.place or said.place, named_at=said.named_at)
                if standing.number in self._named:
                    self._named[standing.number] = better
                return
            standing.differs_since = standing.differs_since or self._steps
            if self._steps - standing.differs_since < _HOLDS_FOR:
                return
        self._count += 1
        self._standing[found.host] = _Standing(found, self._count, self._steps)
        self._named[self._count] = found
        if len(self._named) > _MOST:
            earlier = list(self._named)[:-1]
            del self._named[min(earlier, key=lambda number: _cost(self._named[number]))]
        yield straggler_line(found)


def _is_other_size(one: float, other: float) -> bool:
    less, more = sorted((one, other))
    return more > _TIMES * less and more > less + _MORE


def _cost(straggler: Straggler) -> float:
    return straggler.slowdown * (1 + straggler.last_seen_at - straggler.named_at)
