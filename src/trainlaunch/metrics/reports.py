"""What a host tells the leader about its ranks' steps. Times are durations, as clocks differ."""

from dataclasses import dataclass, field

from trainlaunch.diagnose.cause import StepRange

# Only this many ranks send the moments of their samples, which bounds the leader's work.
PAIRED_RANKS = 8


@dataclass(frozen=True)
class Totals:
    """A host's sums since its attempt began. Times are in seconds."""

    steps: int = 0
    basis: str = ""
    # `span` runs from the start of the first step to the end of the last, and `quiet` from then.
    span: float = 0.0
    quiet: float = 0.0
    input: float = 0.0
    # Long steps took `excess` longer than usual, of which the host's own input and garbage
    # collection account for `explained`. The excess of stalled steps is in `stalled` instead.
    excess: float = 0.0
    explained: float = 0.0
    stalled: float = 0.0
    is_stalled: bool = False


@dataclass(frozen=True)
class GpuLoad:
    """A summary of some readings of one GPU."""

    index: int
    readings: int
    # On average a kernel ran for the share `busy` of the time, at `clock` MHz.
    busy: float
    clock: float
    # At most `used` of its `total` bytes were in use.
    used: int
    total: int
    # For each reason to throttle, this counts the readings that showed it.
    slowdowns: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Window:
    """One rank's steps since its host's last report."""

    rank: int
    # Only these two fields include the steps that were pauses.
    all_steps: int = 0
    all_seconds: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    # Of `seconds`, the rank spent this much waiting for input, collecting garbage, and waiting for
    # a CPU core. `spikes` sums what its long steps took beyond the usual time.
    input: float = 0.0
    collection: float = 0.0
    queued: float = 0.0
    spikes: float = 0.0
    # In `waiting` of its `samples`, the training thread was waiting for other ranks.
    samples: int = 0
    waiting: int = 0
    # The remaining samples are counted by kind and place, under keys like "io train.py:9 in log".
    lines: dict[str, int] = field(default_factory=dict)
    # The data-loader workers are sampled too. Their lines count only while they make a batch.
    worker_samples: int = 0
    worker_lines: dict[str, int] = field(default_factory=dict)
    # Ranks are sampled at the same moments, so these show when all of them waited at once.
    moments: tuple[int, ...] = ()
    waiting_moments: tuple[int, ...] = ()
    gpu: GpuLoad | None = None


@dataclass(frozen=True)
class Metrics:
    """One report of one host."""

    attempt: int
    totals: Totals
    windows: tuple[Window, ...] = ()
    step_range: StepRange = field(default_factory=StepRange)
    # These are the different steps that the host's ranks began from, once those are certain.
    first_steps: tuple[int, ...] = ()
    # This is "transformers" or "lightning" if that library runs the training loop.
    trainer: str = ""


@dataclass(frozen=True)
class HostFinding:
    """What a host has found in its own readings. The leader logs it and keeps it in the record."""

    attempt: int
    kind: str
    # Of all hosts' findings with the same kind and subject, only an attempt's first is kept.
    subject: str
    rank: int | None
    message: str
