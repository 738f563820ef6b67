"""What the record keeps of a job's training, and the sentences for it.

Users' metric patterns run over our log, so a number stands before its word: never `name=number`
or `name: number`. Nor does a sentence begin with a number, as the log's prefix ends in a colon.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from trainlaunch.diagnose.wording import duration, name_ranks

# What is counted as a step. Only the records of earlier releases have the last.
UPDATES, BATCHES, COLLECTIVES = "optimizer", "batches", "collectives"
INPUT, COMPUTE, GC, IO, UNKNOWN = "input", "compute", "gc", "io", "unknown"

_BASES = {BATCHES: " (counted from batches)", COLLECTIVES: " (counted from collectives)"}
_CAUSES = {
    INPUT: "waits for input",
    COMPUTE: "computes for longer",
    GC: "collects garbage",
    IO: "waits for I/O",
}


@dataclass(frozen=True)
class Seconds:
    """They add up to the job's time."""

    prepare: float = 0.0
    startup: float = 0.0
    steps: float = 0.0
    input: float = 0.0
    pauses: float = 0.0
    stalled: float = 0.0
    restart: float = 0.0
    finish: float = 0.0
    # Steps that a later attempt did again, with their input.
    lost: float = 0.0

    @property
    def total(self) -> float:
        return sum(vars(self).values())

    @property
    def stepping(self) -> float:
        """In steps with their input, whether they were kept or lost."""
        return self.steps + self.input + self.lost

    def shares(self) -> dict[str, float]:
        return {name: seconds / (self.total or 1) for name, seconds in asdict(self).items()}


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    cause: str
    place: str
    # By how much it makes the mean step longer: 0.3 is 30%.
    slowdown: float
    # All of the host's ranks, if all are slow.
    ranks: tuple[int, ...] = ()
    # It is slow only in some steps. And `place` is in one of its data-loader workers.
    now_and_then: bool = False
    in_worker: bool = False
    # The job's step counts when it was named, and when it was last seen to be slow.
    named_at: int = 0
    last_seen_at: int = 0


@dataclass(frozen=True)
class Starvation:
    """All ranks wait for input."""

    # Of a step's time.
    share: float
    place: str = ""
    in_worker: bool = False


@dataclass(frozen=True)
class Stretch:
    """A part of one attempt. The longer the job, the longer its stretches."""

    # Seconds since the leader began.
    start: float
    end: float
    attempt: int
    steps: int
    # Seconds in all: in steps with their input, in the input alone, and in pauses and stalls.
    stepping: float
    input: float
    paused: float


@dataclass(frozen=True)
class Lateness:
    """How much longer than a typical rank each of a host's ranks works, as a share of a step."""

    host: str
    ranks: tuple[int, ...]
    shares: tuple[float, ...]


@dataclass(frozen=True)
class AttemptSteps:
    # The number of steps that the attempt began from, or None if that is not known.
    first_step: int | None = None
    # Those of its steps that a later attempt did again.
    lost_steps: int = 0


@dataclass(frozen=True)
class Training:
    # Of all attempts, so a step that is repeated after a restart counts twice.
    steps: int = 0
    seconds: Seconds = field(default_factory=Seconds)
    stragglers: tuple[Straggler, ...] = ()
    basis: str = UPDATES
    starvation: Starvation | None = None
    stretches: tuple[Stretch, ...] = ()
    lateness: tuple[Lateness, ...] = ()
    attempts: tuple[AttemptSteps, ...] = ()

    @property
    def step_time(self) -> float:
        """With input, and without pauses."""
        return self.seconds.stepping / (self.steps or 1)


@dataclass(frozen=True)
class Memory:
    """A host's, in bytes."""

    total: int
    # Seconds since the host began, and the most that was in use since the time before.
    times: tuple[float, ...] = ()
    used: tuple[int, ...] = ()


@dataclass(frozen=True)
class Gpu:
    """One of a host's. Its index is the host's number for it."""

    index: int
    total: int
    # Seconds since the host began. Since the time before: the mean share of the time in which a
    # kernel ran, and the most bytes in use.
    times: tuple[float, ...] = ()
    load: tuple[float, ...] = ()
    used: tuple[int, ...] = ()


@dataclass(frozen=True)
class Finding:
    # A row of `metrics.findings.RULES`.
    kind: str
    # None if it is about the whole job.
    rank: int | None
    host: str | None
    # The job's step count when it was found.
    step: int
    message: str


def progress_line(training: Training, earlier: Training) -> str:
    if earlier.basis != training.basis:  # The count has begun anew.
        earlier = Training()
    now, before = training.seconds, earlier.seconds
    steps, waited = training.steps - earlier.steps, max(0, now.input - before.input)
    stepping = now.stepping - before.stepping
    lately = f"and none in the last {now.total - before.total:.0f} s"
    if steps > 0 and stepping > 0:
        share = min(1, waited / stepping)
        lately = f"lately at {_pace(stepping / steps)}, with {share:.0%} waiting for input"
    return (
        f"Trained {_count(training)} so far{_BASES.get(training.basis, '')}, {lately}. "
        f"The job has spent {now.shares()['steps']:.0%} of its time training."
    )


def gpu_sentence(loads: Sequence[float], used: int, total: int) -> str:
    """The bytes are those of the fullest GPU."""
    busy, memory = (
        f"{sum(loads) / len(loads):.0%} busy",
        f"{used / 2**30:.1f} of {total / 2**30:.1f}",
    )
    if len(loads) == 1:
        return f"Its GPU is {busy}, with {memory} GiB in use."
    return f"Its GPUs are {busy}, and the fullest has {memory} GiB in use."


def uncounted_line(*, is_compiled: bool) -> str:
    if is_compiled:
        return "Steps are not counted, as the optimizer is compiled and no DataLoader is used."
    return (
        "No steps have been counted, as the script has so far neither stepped a torch.optim "
        "optimizer nor read from a DataLoader."
    )


def closing_line(training: Training) -> str:
    shares = sorted(training.seconds.shares().items(), key=lambda item: -item[1])
    parts = ", ".join(f"{share:.0%} {name}" for name, share in shares if share >= 0.005)
    lost = sum(attempt.lost_steps for attempt in training.attempts)
    return (
        f"Trained {_count(training)} in all{_BASES.get(training.basis, '')}, at "
        f"{_pace(training.step_time)}. The job's {duration(training.seconds.total)} were {parts}."
    ) + (f" Restarts lost {lost} of those steps." if lost else "")


def straggler_line(straggler: Straggler) -> str:
    who = f"Rank {straggler.rank} on {straggler.host}"
    if straggler.ranks:
        who = f"The whole of {straggler.host} ({name_ranks(straggler.ranks)})"
    effect = f"makes each step {straggler.slowdown:.0%} longer"
    if straggler.now_and_then:
        effect = f"is slow now and then, which makes steps {straggler.slowdown:.0%} longer overall"
    if straggler.cause not in _CAUSES:
        return f"{who} {effect}, for a reason that its stacks do not show."
    where = _where(straggler.place, straggler.in_worker)
    return f"{who} {effect}: it {_CAUSES[straggler.cause]}{where}."


def recovery_line(straggler: Straggler) -> str:
    return f"The other ranks no longer wait for rank {straggler.rank} on {straggler.host}."


def starvation_line(starvation: Starvation) -> str:
    return (
        f"All ranks wait for input, for {starvation.share:.0%} of the steps' time"
        f"{_where(starvation.place, starvation.in_worker)}. More data-loader workers, less work "
        "for each sample or faster storage would help, or persistent_workers=True if epochs are "
        "short."
    )


def _where(place: str, in_worker: bool) -> str:
    return f", at {place}{' (in a data-loader worker)' * in_worker}" if place else ""


def _count(training: Training) -> str:
    return f"{training.steps} step{'s' * (training.steps != 1)}"


def _pace(seconds: float) -> str:
    """Always in seconds and never with an exponent, so that one metric pattern reads it."""
    return f"{seconds:.{2 if seconds >= 1 else 4 if seconds >= 0.01 else 6}f} s a step"
