"""What is sampled of a rank to tell whether it works, and the grades of work and of stalls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from trainlaunch.diagnose.tracebacks import Frame
from trainlaunch.hardware.activity import Usage
from trainlaunch.hardware.network import Traffic


class Stall(IntEnum):
    MOVING = 0
    # Nothing gets done that we can see, but something may that we cannot.
    UNSURE = 1
    # Nothing gets done, though not yet for as long as hang_timeout.
    STILL = 2
    STUCK = 3


class Work(IntEnum):
    NONE = 0
    # It polls, trickles, or spins at one place.
    DOUBTFUL = 1
    # It computes or transfers, as an endless loop may too.
    BUSY = 2
    HEADWAY = 3


class Stance(Enum):
    """What a thread's stack says of it. Only in the first does its waking mean anything."""

    FREE = auto()
    # The GIL is held, so we cannot ask. A thread that waits for it wakes all the time.
    SILENT = auto()
    # In a rendezvous, in a collective, and in a backward pass or a library's poll of its workers.
    MEETS = auto()
    AWAITS_RANKS = auto()
    AWAITS_WORKERS = auto()
    # It looks at a flag or a file between sleeps, or waits for a queue that we cannot find.
    LOOKS = auto()
    # In a loop that only sleeps, and cannot end.
    IDLES = auto()


@dataclass(frozen=True)
class Pulse:
    """A probe's cheap answer."""

    completed: int = 0
    # The back end of an unfinished collective.
    pending: str = ""
    batches: int = 0


@dataclass(frozen=True)
class Strand:
    """The training thread, or one that it waits for."""

    thread: int
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Insight:
    """A probe's answer in a rank that makes no headway."""

    strands: tuple[Strand, ...] = ()
    awaited_children: tuple[int, ...] = ()
    # Changes whenever a strand has moved.
    position: str = ""
    python_threads: tuple[int, ...] = ()
    # Those that use psutil, and so read /proc.
    monitors: tuple[int, ...] = ()
    # Of our own threads. And through Python's sockets, while that is counted.
    our_cpu: float = 0.0
    socket_bytes: int | None = None


@dataclass(frozen=True)
class Sample:
    time: float
    usage: Usage
    # The process that trains.
    main: int = 0
    # The probe's latest answers, which are old ones while the GIL is held.
    pulse: Pulse = field(default_factory=Pulse)
    insight: Insight = field(default_factory=Insight)
    # By strand. And the processes that they wait for, which without a probe are all.
    stances: Mapping[int, Stance] = field(default_factory=dict)
    awaited: Collection[int] = ()
    # Bytes of the log.
    logged: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    has_gpu: bool = False

    @property
    def waits_in_nccl(self) -> bool:
        """The first collective sets NCCL up, and a blocking one waits, with nothing recorded."""
        unrecorded = self.has_gpu and Stance.AWAITS_RANKS in self.stances.values()
        return self.pulse.pending == "nccl" or unrecorded


@dataclass(frozen=True)
class Activity:
    work: Work
    # What its background did, in the seconds that mere ticking would take for it.
    background: float = 0.0
