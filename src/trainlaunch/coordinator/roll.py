"""The first host's part in a rendezvous: it collects the claims, and says why ranks cannot meet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trainlaunch.coordinator.events import Timer
from trainlaunch.coordinator.messages import Registrations, Unmet
from trainlaunch.coordinator.orders import SetTimer
from trainlaunch.coordinator.terms import Terms
from trainlaunch.diagnose.rendezvous import (
    Kind,
    Seat,
    find_obstacles,
    find_stranded,
    is_one_world,
)

# Registrations are collected for this long, so that many hosts cost few reviews.
_BATCH = 0.25
_PATIENCE = 20.0


@dataclass
class Roll:
    """Who has claimed which rank, in one launch of the training."""

    terms: Terms
    # Its timers have this step's number. Neighbours each go at their own pace, so their roll
    # outlasts the first host's steps.
    opened: int = 0
    claims: Mapping[str, Registrations] = field(default_factory=dict)
    review_due: bool = False
    # Those that were waiting when the RENDEZVOUS timer was set. Empty while it is not set.
    timed: frozenset[Seat] = frozenset()
    # As of the latest review: some of those were still waiting when it rang.
    overdue: bool = False
    told: frozenset[Kind] = frozenset()

    def note(self, host: str, claims: Registrations) -> Iterator[SetTimer]:
        self.claims = {**self.claims, host: claims}
        if not self.review_due:
            self.review_due = True
            yield SetTimer(Timer.REGISTRATIONS_BATCH, self.opened, _BATCH)

    def review(self, timer: Timer) -> Iterator[SetTimer | Unmet]:
        terms, seats = self.terms, self._seats()
        waiting = frozenset(seat for seat in seats if seat.waits)
        if timer is Timer.RENDEZVOUS:
            self.overdue, self.timed = bool(waiting & self.timed), frozenset()
        else:
            self.overdue = self.review_due = False
        if waiting and not (self.timed or self.overdue):
            self.timed, patience = waiting, min(_PATIENCE, terms.settings.limits().explain)
            yield SetTimer(Timer.RENDEZVOUS, self.opened, patience)

        obstacles = find_obstacles(seats, overdue=self.overdue and terms.is_first)
        if self.overdue and not terms.is_first:
            obstacles += find_stranded(seats, terms.hosts[0])
        for obstacle in obstacles:
            if obstacle.kind not in self.told:
                self.told |= {obstacle.kind}
                yield Unmet(obstacle.text, is_final=not self.overdue)

    def shows_one_world(self, step: int) -> bool:
        hosts = len(self.terms.hosts)
        in_step = sum(claims.step == step for claims in self.claims.values())
        return in_step == hosts and is_one_world(self._seats(), hosts, overdue=self.overdue)

    def _seats(self) -> list[Seat]:
        heard = (host for host in self.terms.hosts if host in self.claims)
        return [Seat(host, claim) for host in heard for claim in self.claims[host].claims]
