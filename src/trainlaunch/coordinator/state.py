"""One host's coordinator, as a value. docs/architecture.md has the diagram."""

from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from trainlaunch.coordinator.course import LAUNCH, Step
from trainlaunch.coordinator.leader import Leader
from trainlaunch.coordinator.messages import Done, Registrations, Trouble
from trainlaunch.coordinator.neighbours import Neighbours
from trainlaunch.coordinator.roll import Roll
from trainlaunch.coordinator.terms import Terms
from trainlaunch.coordinator.uniting import Candidate
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import Verdict


class Phase(Enum):
    # A follower that has no link to its leader yet.
    SEEKING_LEADER = auto()
    FOLLOWING = auto()
    # The first of the hosts that share their fate, or a host that shares its fate with none.
    LEADING = auto()
    # It has lost its leader, or never found it. It ends the attempt, and launches nothing more.
    LEADERLESS = auto()
    # Its own failure is secondary, and a neighbour may know the cause.
    CONSULTING = auto()
    FINISHING = auto()
    AWAITING_NEIGHBOURS = auto()
    LEFT = auto()

    @property
    def takes_steps(self) -> bool:
        return self in (Phase.SEEKING_LEADER, Phase.FOLLOWING, Phase.LEADING, Phase.LEADERLESS)


@dataclass
class State:
    """Only `advance` changes one, in a copy. That shares its collections, so none is mutated."""

    terms: Terms
    phase: Phase
    # Where this host decides: while LEADING or LEADERLESS.
    leader: Leader | None = None
    # Where the hosts do not share their fate.
    neighbours: Neighbours | None = None
    # Where they do not yet, but might. And once they do, the hosts that withdrew too late.
    candidate: Candidate | None = None
    withdrawn: frozenset[str] = frozenset()
    # Of the first host. A neighbour keeps its own while it has no link to that one.
    roll: Roll | None = None

    step: Step = field(default_factory=Step)
    # In this step: why the leader has halted it, and what this host has reported. A host that
    # loses its leader goes on from these.
    halted_by: Cause | None = None
    reported: tuple[Trouble | Done, ...] = ()
    # In the latest launch of the training: this host's claims, and what was said of the rendezvous.
    claims: Registrations | None = None
    unmet: tuple[str, ...] = ()
    # The failure elsewhere that the log has told of in this step.
    told_of: Cause | None = None
    # Of the latest launch, and in the end of the job.
    verdict: Verdict = field(default_factory=Verdict)
    failed_attempts: tuple[Verdict, ...] = ()
    stop: str = ""
    join_overdue: bool = False

    @classmethod
    def initial(cls, terms: Terms) -> "State":
        first, *others = terms.hosts
        if others and not terms.shares_fate:
            running = frozenset(terms.hosts if terms.is_first else ())
            alone = replace(terms.settings, max_restarts=0, hang_timeout=None)
            leader = Leader(replace(terms, settings=alone))
            neighbours = Neighbours(terms.host, first, running)
            candidate = Candidate() if terms.may_unite else None
            return cls(terms, Phase.LEADING, leader, neighbours, candidate, roll=Roll(terms))
        if terms.is_first:
            return cls(terms, Phase.LEADING, Leader(terms, len(terms.hosts), frozenset(others)))
        return cls(terms, Phase.SEEKING_LEADER)

    def copy(self) -> "State":
        twin = copy(self)
        twin.leader = self.leader and self.leader.copy()
        twin.neighbours = self.neighbours and copy(self.neighbours)
        twin.candidate = self.candidate and copy(self.candidate)
        twin.roll = self.roll and copy(self.roll)
        return twin

    @property
    def is_training(self) -> bool:
        """Unlike `Step.is_training`, only in the launch itself."""
        return self.phase.takes_steps and self.step.task == LAUNCH and self.step.is_training

    @property
    def is_done(self) -> bool:
        return any(isinstance(report, Done) for report in self.reported)

    @property
    def is_ending(self) -> bool:
        troubled = any(isinstance(report, Trouble) for report in self.reported)
        return bool(self.stop or self.halted_by or troubled)
