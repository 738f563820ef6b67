"""All that can happen to a coordinator."""

from dataclasses import dataclass
from enum import Enum, auto

from trainlaunch.coordinator.messages import Message, Registrations, Report
from trainlaunch.diagnose.cause import Cause


@dataclass(frozen=True)
class Started:
    pass


@dataclass(frozen=True)
class StopRequested:
    signal: str


@dataclass(frozen=True)
class Unwinding:
    """The answer to LookForExceptions: a rank has raised this, and has not ended yet."""

    cause: Cause


@dataclass(frozen=True)
class Tidied:
    """The agent has written the outcome, and stored what was to be stored."""


class Timer(Enum):
    JOIN_REMINDER = auto()
    JOIN_DEADLINE = auto()
    # For the cause behind a secondary failure.
    PATIENCE = auto()
    GONE_BATCH = auto()
    NEIGHBOURS_ANSWER = auto()
    NEIGHBOURS_FINISH = auto()
    REGISTRATIONS_BATCH = auto()
    # For the ranks that others wait for in a rendezvous.
    RENDEZVOUS = auto()
    # For the news that the ranks show one world, once this host's have ended.
    UNITING = auto()


@dataclass(frozen=True)
class TimerRang:
    timer: Timer
    # The step in which it was set. Timers are never cancelled, so it may be an earlier one.
    step: int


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


class Ending(Enum):
    GOODBYE = auto()
    CLOSED = auto()
    SILENT = auto()
    GARBLED = auto()


@dataclass(frozen=True)
class LinkEnded:
    host: str
    how: Ending
    # Seconds for which we ourselves sent no heartbeat, if the peer has not spoken since.
    own_silence: float = 0.0


Event = (
    Started
    | StopRequested
    | Report
    | Registrations
    | Unwinding
    | Tidied
    | TimerRang
    | CannotListen
    | LinkOpened
    | Heard
    | LinkEnded
)
