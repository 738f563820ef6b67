"""Keeps track of the ranks in a rendezvous, and decides when to say why they cannot meet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trainlaunch.coordinator.events import HostConfig, SetTimer, Timer
from trainlaunch.coordinator.messages import RendezvousWarning
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.diagnose.rendezvous import Member, ObstacleKind, find_obstacles, find_stranded

# Registrations are collected for this long, so that many hosts cost few reviews.
_BATCH = 0.25
_PATIENCE = 20.0


@dataclass
class Registry:
    """The registrations of one attempt at the training.

    The leader's registry has those of all hosts. Another host uses its own only while it has no
    link to the leader.
    """

    config: HostConfig
    attempt: int = 1
    by_host: Mapping[str, tuple[Registration, ...]] = field(default_factory=dict)
    is_review_due: bool = False
    # These ranks were waiting when the RENDEZVOUS timer was set. It is empty while none is set.
    timed: frozenset[Member] = frozenset()
    warned_of: frozenset[ObstacleKind] = frozenset()

    def note(self, host: str, ranks: tuple[Registration, ...]) -> Iterator[SetTimer]:
        self.by_host = {**self.by_host, host: ranks}
        if not self.is_review_due:
            self.is_review_due = True
            yield SetTimer(Timer.REGISTRATIONS_BATCH, self.attempt, _BATCH)

    def review(self, timer: Timer) -> Iterator[SetTimer | RendezvousWarning]:
        """Warn once of each kind of obstacle."""
        config, is_overdue = self.config, False
        members = [Member(host, it) for host in config.hosts for it in self.by_host.get(host, ())]
        waiting = frozenset(member for member in members if member.waits)
        if timer is Timer.RENDEZVOUS:
            is_overdue, self.timed = bool(waiting & self.timed), frozenset()
        else:
            self.is_review_due = False
        if waiting and not (self.timed or is_overdue):
            self.timed, patience = waiting, min(_PATIENCE, config.settings.limits().explain)
            yield SetTimer(Timer.RENDEZVOUS, self.attempt, patience)

        obstacles = find_obstacles(members, overdue=is_overdue and config.is_leader)
        if is_overdue and not config.is_leader:
            obstacles += find_stranded(members, config.leader)
        for obstacle in obstacles:
            if obstacle.kind not in self.warned_of:
                self.warned_of |= {obstacle.kind}
                yield RendezvousWarning(obstacle.text, is_final=not is_overdue)
