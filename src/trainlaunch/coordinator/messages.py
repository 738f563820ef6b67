"""Everything that the hosts' coordinators say to each other.

A message that belongs to a phase carries that phase's number, and is ignored in any other phase.
That keeps a late message from halting the next attempt.
"""

from dataclasses import dataclass, field

from trainlaunch.coordinator.phases import Outline, Phase
from trainlaunch.diagnose.cause import Cause, RankExit, StepRange
from trainlaunch.diagnose.evidence import RankState, Registration
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.metrics.reports import HostFinding, Metrics

# By host, the public facts that a phase has produced, such as a port or a public key.
Facts = dict[str, dict[str, str]]


# Reports go from a supervisor to the controller.


@dataclass(frozen=True)
class Trouble:
    """Something has failed on this host. It is sent at once, while the ranks may still run."""

    phase: int
    cause: Cause


@dataclass(frozen=True)
class Done:
    """A host has ended its part of a phase, whether that went well or not."""

    phase: int
    facts: dict[str, str] = field(default_factory=dict)
    # PREPARE ends with the launches that the host has planned.
    launches: tuple[Outline, ...] = ()
    exits: tuple[RankExit, ...] = ()
    # The causes that were sent as Trouble, with all that has been learned since.
    causes: tuple[Cause, ...] = ()
    # Where the ranks stood before they were ended.
    states: tuple[RankState, ...] = ()
    killed: tuple[str, ...] = ()
    # After a stop, this says whether the model or checkpoint folder has changed.
    wrote: bool = False
    step_range: StepRange | None = None


@dataclass(frozen=True)
class Gone:
    """These ranks will enter no more collectives. After a halt, every host is told so."""

    phase: int
    ended: tuple[int, ...] = ()
    # The rank at fault counts too, once it is itself blocked in a collective.
    blocked: tuple[int, ...] = ()
    host_lost: bool = False

    def __or__(self, other: "Gone") -> "Gone":
        lost = self.host_lost or other.host_lost
        return Gone(other.phase, self.ended + other.ended, self.blocked + other.blocked, lost)


@dataclass(frozen=True)
class Stalled:
    """A host's stall level has changed."""

    phase: int
    level: Stall
    # The limit that has passed or, when a stall ends, how long it has lasted.
    seconds: float = 0.0


@dataclass(frozen=True)
class Evidence:
    """A host answers an Inquiry with its ranks' stacks and collectives."""

    phase: int
    level: Stall
    states: tuple[RankState, ...]
    seconds: float = 0.0


Report = Trouble | Done | Gone | Stalled | Evidence


# Decisions go from the controller to every host that it decides for.


@dataclass(frozen=True)
class Begin:
    phase: Phase
    # How the latest launch has ended, as far as is known.
    verdict: Verdict = field(default_factory=Verdict)
    # The leader gets every host's facts from the phase before. The others get only the leader's.
    facts: Facts = field(default_factory=dict)


@dataclass(frozen=True)
class Halt:
    """Cut this phase short. The reason is `cause` or, if there is none, a stop."""

    phase: int
    cause: Cause | None = None


@dataclass(frozen=True)
class Stop:
    """The job is to stop. Any host may send this to the controller, which repeats it to all."""

    by: str
    signal: str = "SIGTERM"


@dataclass(frozen=True)
class Inquiry:
    """Every host has stalled, and is asked where its ranks stand."""

    phase: int
    # The attempt is about to be ended, so looking into a rank may disturb it.
    is_final: bool = False


@dataclass(frozen=True)
class StallFound:
    """This explains a stall that does not end the attempt."""

    phase: int
    level: Stall
    cause: Cause


@dataclass(frozen=True)
class StallOver:
    phase: int
    seconds: float


@dataclass(frozen=True)
class End:
    verdict: Verdict


Decision = Begin | Halt | Stop | Gone | Inquiry | StallFound | StallOver | End


# News passes between the leader and the other hosts, and belongs to no phase.


@dataclass(frozen=True)
class Registrations:
    """The places that a host's ranks have in process groups. A rank that ends keeps its place."""

    attempt: int
    ranks: tuple[Registration, ...]


@dataclass(frozen=True)
class RendezvousWarning:
    """This says why the ranks have not met. It ends nothing."""

    text: str
    # No rank that is merely late could mend it.
    is_final: bool = False


@dataclass(frozen=True)
class Failed:
    """A host that ends by itself has failed. The leader repeats the first cause to all hosts."""

    cause: Cause


@dataclass(frozen=True)
class Finished:
    """A host that ends by itself has written its outcome."""


News = Registrations | RendezvousWarning | Failed | Finished

# The last two bypass the coordinator, and go straight to the leader's `Progress`.
Message = Report | Decision | News | Metrics | HostFinding
