"""What a host tells the leader of its ranks' steps. Times are durations, as clocks differ."""

from dataclasses import dataclass, field

from trainlaunch.diagnose.cause import StepRange

# The moments of samples are compared among this many ranks, which bounds the leader's work.
PAIRED_RANKS = 8


@dataclass(frozen=True)
class Totals:
    """Of one attempt so far."""

    steps: int = 0
    basis: str = ""
    # From the first step's beginning to the last one's end, and from there until now.
    span: float = 0.0
    quiet: float = 0.0
    input: float = 0.0
    # By how much its long steps were longer than usual, and how much of that is explained by its
    # own input and garbage collection. Stalls are apart.
    excess: float = 0.0
    explained: float = 0.0
    stalled: float = 0.0
    is_stalled: bool = False


@dataclass(frozen=True)
class GpuLoad:
    """The readings of a rank's GPU in one window."""

    index: int
    readings: int
    # Means: the share of the time in which a kernel ran, and MHz.
    busy: float
    clock: float
    # In bytes: the most that was in use, and all that it has.
    used: int
    total: int
    # How many of the readings showed each reason for a slowdown.
    slowdowns: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Window:
    """One rank's steps since its host's last report."""

    rank: int
    # All of them. The other fields leave the pauses out.
    all_steps: int = 0
    all_seconds: float = 0.0
    steps: int = 0
    # Seconds: in all, waiting for input, collecting garbage, waiting for a core, and the excess of
    # its long steps.
    seconds: float = 0.0
    input: float = 0.0
    collection: float = 0.0
    queued: float = 0.0
    spikes: float = 0.0
    # Samples of its training thread, and those in which it waited for other ranks.
    samples: int = 0
    waiting: int = 0
    # The commonest of the others, by kind and place, as in "io train.py:9 in log".
    lines: dict[str, int] = field(default_factory=dict)
    # Samples of its data-loader workers, and where they were when they fetched.
    worker_samples: int = 0
    worker_lines: dict[str, int] = field(default_factory=dict)
    # The moments at which it was sampled, and those at which it waited.
    moments: tuple[int, ...] = ()
    waiting_moments: tuple[int, ...] = ()
    gpu: GpuLoad | None = None


@dataclass(frozen=True)
class Metrics:
    attempt: int
    totals: Totals
    windows: tuple[Window, ...] = ()
    step_range: StepRange = field(default_factory=StepRange)
    # The different steps that its ranks began from, as far as that is final.
    first_steps: tuple[int, ...] = ()
    # The library whose loop makes the steps, if it is one that `metrics.resuming` knows.
    trainer: str = ""
