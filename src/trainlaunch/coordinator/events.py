"""What passes between a supervisor and its coordinator: a config, then events in and orders out."""

from dataclasses import dataclass
from enum import Enum, auto

from trainlaunch.coordinator.messages import (
    Begin,
    Gone,
    Halt,
    Inquiry,
    Message,
    Registrations,
    RendezvousWarning,
    Report,
    StallFound,
    StallOver,
    Stop,
)
from trainlaunch.coordinator.phases import Phase
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.settings import Settings


@dataclass(frozen=True)
class HostConfig:
    host: str
    # The hosts on the control channel, in rank order. The first is the leader.
    hosts: tuple[str, ...]
    settings: Settings
    # The hosts start, halt, restart and end together. If not, each goes at its own pace.
    shares_fate: bool = True
    # The platform ends all hosts when one exits, so a host that has succeeded waits for the others.
    exits_together: bool = False

    @property
    def leader(self) -> str:
        return self.hosts[0]

    @property
    def is_leader(self) -> bool:
        return self.host == self.leader

    @property
    def judges(self) -> bool:
        """True if this host comes to its verdicts by itself, and not from the leader."""
        return self.is_leader or not self.shares_fate


class Timer(Enum):
    JOIN_REMINDER = auto()
    JOIN_DEADLINE = auto()
    # A secondary failure waits for the failure behind it: before the halt, or before the verdict.
    CAUSE_BEFORE_HALT = auto()
    CAUSE_BEFORE_VERDICT = auto()
    GONE_BATCH = auto()
    OTHER_HOSTS = auto()
    REGISTRATIONS_BATCH = auto()
    # Some ranks wait in a rendezvous, and the others are given this long to come.
    RENDEZVOUS = auto()


class LinkEnd(Enum):
    GOODBYE = auto()
    CLOSED = auto()
    SILENT = auto()
    GARBLED = auto()


# Events


@dataclass(frozen=True)
class Started:
    pass


@dataclass(frozen=True)
class StopRequested:
    signal: str


@dataclass(frozen=True)
class Unwinding:
    """This answers LookForExceptions: a rank has raised an exception, and has not ended yet."""

    cause: Cause


@dataclass(frozen=True)
class OutcomeWritten:
    """The supervisor has carried out Finish."""


@dataclass(frozen=True)
class TimerRang:
    timer: Timer
    # Timers are never cancelled, so each has the number of the phase in which it was set. The two
    # timers of the rendezvous have the number of the attempt.
    number: int


@dataclass(frozen=True)
class CannotListen:
    cause: Cause


@dataclass(frozen=True)
class LinkOpened:
    host: str


@dataclass(frozen=True)
class Heard:
    host: str
    message: Message


@dataclass(frozen=True)
class LinkEnded:
    host: str
    how: LinkEnd
    # For so many seconds this host itself sent no heartbeat, and the peer has not spoken since.
    own_silence: float = 0.0


Event = (
    Started
    | StopRequested
    | Report
    | Registrations
    | Unwinding
    | OutcomeWritten
    | TimerRang
    | CannotListen
    | LinkOpened
    | Heard
    | LinkEnded
)


# Orders. Most of the controller's decisions are also orders, just as they are.


@dataclass(frozen=True)
class Connect:
    """Open the control channel: the leader listens, and the other hosts call it."""


@dataclass(frozen=True)
class Send:
    message: Message
    # With None, it goes to every host that this one has a link to.
    to: str | None = None


@dataclass(frozen=True)
class SetTimer:
    timer: Timer
    number: int
    seconds: float


@dataclass(frozen=True)
class LookForExceptions:
    """Another host has lost a peer. Find out whether a rank here is handling the reason."""


@dataclass(frozen=True)
class Finish:
    """Write the outcome, and store what is to outlast the job."""

    verdict: Verdict
    last_phase: Phase
    failed_attempts: tuple[Verdict, ...] = ()


@dataclass(frozen=True)
class Leave:
    """Close the control channel, and exit."""


@dataclass(frozen=True)
class Restarting:
    verdict: Verdict
    # The last phase of the attempt that has failed.
    phase: Phase


# These orders ask only for a line in the log.


@dataclass(frozen=True)
class AwaitingJoin:
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class AwaitingExit:
    pass


@dataclass(frozen=True)
class FailedElsewhere:
    cause: Cause


Notice = AwaitingJoin | AwaitingExit | FailedElsewhere | StallFound | StallOver | RendezvousWarning

Order = (
    Connect
    | Send
    | SetTimer
    | Begin
    | Halt
    | Stop
    | Gone
    | Inquiry
    | LookForExceptions
    | Restarting
    | Finish
    | Leave
    | Notice
)
