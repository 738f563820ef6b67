"""All that coordinators say to each other.

A message that belongs to a step has its number, and counts for nothing in any other step.
"""

from dataclasses import dataclass, field

from trainlaunch.coordinator.course import Course, Step
from trainlaunch.diagnose.cause import Cause, RankExit, StepRange
from trainlaunch.diagnose.evidence import RankState, Registration
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.metrics.reports import Metrics

# By host: public facts that a step has brought forth, such as a port or a public key.
Facts = dict[str, dict[str, str]]


# Reports. An agent makes them, and its coordinator passes them on to the leader.


@dataclass(frozen=True)
class Trouble:
    step: int
    cause: Cause


@dataclass(frozen=True)
class Done:
    """A host has ended its part of a step, for better or worse."""

    step: int
    facts: dict[str, str] = field(default_factory=dict)
    # After PREPARE: what it has planned.
    course: Course = ()
    exits: tuple[RankExit, ...] = ()
    # Fuller versions of the causes that it sent as Trouble.
    causes: tuple[Cause, ...] = ()
    # Where its ranks stood before they were ended.
    states: tuple[RankState, ...] = ()
    # What it killed. And after a stop, whether its model or checkpoint folder has changed.
    killed: tuple[str, ...] = ()
    wrote: bool = False
    step_range: StepRange | None = None


@dataclass(frozen=True)
class Gone:
    """Ranks that will enter no more collectives. The leader passes it on once it has halted."""

    step: int
    ended: tuple[int, ...] = ()
    # The rank at fault, once it is itself blocked in a collective.
    blocked: tuple[int, ...] = ()
    host_lost: bool = False

    def __or__(self, other: "Gone") -> "Gone":
        lost = self.host_lost or other.host_lost
        return Gone(other.step, self.ended + other.ended, self.blocked + other.blocked, lost)


@dataclass(frozen=True)
class Stalled:
    """A host's level has changed."""

    step: int
    level: Stall
    # The limit that has passed or, at a stall's end, how long it has lasted.
    seconds: float = 0.0


@dataclass(frozen=True)
class Evidence:
    """The answer to an Inquiry."""

    step: int
    level: Stall
    states: tuple[RankState, ...]
    seconds: float = 0.0


Report = Trouble | Done | Gone | Stalled | Evidence


# Decisions. The leader makes them, and every host heeds them.


@dataclass(frozen=True)
class Begin:
    step: Step
    # How the latest launch has ended, as far as is known.
    verdict: Verdict = field(default_factory=Verdict)
    # From the step before. The leader gets every host's, the others the leader's.
    facts: Facts = field(default_factory=dict)


@dataclass(frozen=True)
class Halt:
    """Cut this step short: because of `cause`, or without one because of a stop."""

    step: int
    cause: Cause | None = None


@dataclass(frozen=True)
class Stop:
    """The job is to stop. Any host may ask the leader for this."""

    by: str
    signal: str = "SIGTERM"


@dataclass(frozen=True)
class Inquiry:
    """Say where the ranks stand."""

    step: int
    # The attempt is about to be ended.
    is_final: bool = False


@dataclass(frozen=True)
class StallFound:
    """A stall that does not end the attempt."""

    step: int
    level: Stall
    cause: Cause


@dataclass(frozen=True)
class StallOver:
    step: int
    seconds: float


@dataclass(frozen=True)
class End:
    verdict: Verdict


Decision = Begin | Halt | Stop | Gone | Inquiry | StallFound | StallOver | End


# News. It passes between hosts that do not share their fate, by way of the first.


@dataclass(frozen=True)
class FirstCause:
    cause: Cause


@dataclass(frozen=True)
class CauseWanted:
    """A host has a secondary failure, and asks for exceptions that are still unwinding."""


@dataclass(frozen=True)
class Finished:
    """To the first host: the sender has finished. From it: all have."""


News = FirstCause | CauseWanted | Finished


# The rendezvous. Every host sends its Registrations to the first, whether or not they share their fate.


@dataclass(frozen=True)
class Registrations:
    """Those of a host's ranks, whenever they have changed. A rank that ends keeps its claim."""

    step: int
    claims: tuple[Registration, ...]


@dataclass(frozen=True)
class Unmet:
    """Why the ranks have not met. It ends nothing."""

    text: str
    # No rank that is only late could mend it.
    is_final: bool = False


@dataclass(frozen=True)
class Unite:
    """The ranks show one world. From now on the first host leads the others."""

    step: int


@dataclass(frozen=True)
class Withdrawal:
    """The sender has ended its launch as a neighbour, and will heed no Unite."""

    gone: Gone
    cause: Cause | None = None


# Metrics go from agent to agent, as nothing is decided on them.
Message = Report | Decision | News | Registrations | Unmet | Unite | Withdrawal | Metrics
