"""The types of the record that each host writes to `output/data/trainlaunch/HOST.json`.

A field's name is its key in the JSON. Users keep records, so every later release must read them.
A new field needs a default. For any other change, raise FORMAT and migrate the older records.

A class whose name begins with `Stored` is the frozen copy of a class that we use inside, which is
therefore free to change. `supervisor/record_writer.py` makes the copies.
"""

from dataclasses import asdict, dataclass, field

FORMAT = 1
FOLDER = "trainlaunch"

# `Training.basis` says what was counted as a step. Only older records count collectives.
UPDATES, BATCHES, COLLECTIVES = "optimizer", "batches", "collectives"
# `Straggler.cause` is one of these.
INPUT, COMPUTE, GC, IO, UNKNOWN = "input", "compute", "gc", "io", "unknown"


@dataclass(frozen=True)
class StoredBlame:
    """The host or rank that a preflight test blames."""

    advice: str
    host: str
    rank: int | None = None
    with_output: bool = False


@dataclass(frozen=True)
class StoredCause:
    """Why a job or a launch failed. `diagnose.cause.Cause` explains the fields."""

    headline: str
    host: str
    rank: int | None = None
    place: str = ""
    advice: str = ""
    detail: str = ""
    script_reason: str = ""
    exit_code: int = 1
    # True for a secondary failure, which only follows from a failure elsewhere.
    echo: bool = False
    retry: bool = False
    hung: bool = False
    timed_out: bool = False
    unwinding: bool = False
    gave_up: bool = False
    finding: StoredBlame | None = None
    broken: str = ""
    on_device: bool = False
    step: int = 0


@dataclass(frozen=True)
class StoredVerdict:
    """How a job or a launch ended. `diagnose.verdict.Verdict` explains the fields."""

    exit_code: int = 0
    cause: StoredCause | None = None
    stop: str = ""
    aftermath: str = ""
    killed: tuple[str, ...] = ()

    @property
    def completed(self) -> bool:
        return self.exit_code == 0 and not self.stop


@dataclass(frozen=True)
class StoredCall:
    """One collective, send or receive. `diagnose.evidence.Call` explains the fields."""

    stream: str
    number: int
    operation: str
    tensors: str = ""
    signature: str = ""
    pending: bool = False
    place: str = ""
    peer: int | None = None

    @property
    def group(self) -> str:
        return self.stream.partition(" ")[2]


@dataclass(frozen=True)
class StoredRegistration:
    """A rank's place in its group. `diagnose.evidence.Registration` explains the fields."""

    rank: int
    size: int
    address: str = ""
    stage: str = "assigned"
    launcher: str = ""
    of_agent: bool = False


@dataclass(frozen=True)
class StoredRank:
    """Where a rank stood at a failure. `diagnose.evidence.RankState` explains the fields."""

    rank: int
    host: str
    state: str = "running"
    place: str = ""
    stack: tuple[str, ...] = ()
    inside: str = ""
    calls: tuple[StoredCall, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    groups: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    refused: StoredCall | None = None
    handling: str = ""
    overrun: bool = False
    claim: StoredRegistration | None = None
    peers: tuple[int, ...] = ()
    held_up: bool = False
    uses_nccl: bool = False
    connects: bool = False


@dataclass(frozen=True)
class StoredPhase:
    """One part of a host's time. `start` and `end` are seconds since the host began."""

    # The name is "join", "prepare", "linger", or that of a launch, such as "preflight" or "train".
    name: str
    start: float
    end: float
    # Only a launch has an attempt number and a verdict, and only a failed one has ranks.
    attempt: int = 0
    verdict: StoredVerdict | None = None
    ranks: tuple[StoredRank, ...] = ()


@dataclass(frozen=True)
class PlanSummary:
    """How a host started its ranks, with secrets redacted."""

    runner: str
    why: str
    local_ranks: int
    world_size: int
    command: tuple[str, ...]
    # This is the launcher's command line.
    engine: tuple[str, ...] = ()
    # The variables that SageMaker gives every script are left out.
    env: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Seconds:
    """The job's time by category. Each second is in exactly one."""

    prepare: float = 0.0
    startup: float = 0.0
    steps: float = 0.0
    input: float = 0.0
    pauses: float = 0.0
    stalled: float = 0.0
    restart: float = 0.0
    finish: float = 0.0
    # Steps that a later attempt did again count here, together with their wait for input.
    lost: float = 0.0

    @property
    def total(self) -> float:
        return sum(vars(self).values())

    @property
    def stepping(self) -> float:
        """The time of all steps, kept or lost, including their wait for input."""
        return self.steps + self.input + self.lost

    def shares(self) -> dict[str, float]:
        return {name: seconds / (self.total or 1) for name, seconds in asdict(self).items()}


@dataclass(frozen=True)
class Straggler:
    """A rank, or a whole host, that keeps the other ranks waiting."""

    rank: int
    host: str
    cause: str
    place: str
    # A slowdown of 0.3 makes the mean step 30% longer.
    slowdown: float
    # If the whole host is slow, these are its ranks.
    ranks: tuple[int, ...] = ()
    # True if the rank is slow in only some steps.
    now_and_then: bool = False
    # True if `place` is in one of the rank's data-loader workers.
    in_worker: bool = False
    # The job had made this many steps when the rank was named, and when it was last seen slow.
    named_at: int = 0
    last_seen_at: int = 0


@dataclass(frozen=True)
class Starvation:
    """All ranks wait for input, for `share` of each step."""

    share: float
    place: str = ""
    in_worker: bool = False


@dataclass(frozen=True)
class Stretch:
    """A part of one attempt, for the chart of step time. A longer job has longer stretches."""

    # Both are seconds since the leader began.
    start: float
    end: float
    attempt: int
    steps: int
    # These sum the seconds in steps (input included), in input alone, and in pauses and stalls.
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
    """The step that an attempt began from, if known, and how many of its steps were done again."""

    first_step: int | None = None
    lost_steps: int = 0


@dataclass(frozen=True)
class Line:
    """A line that takes `share` of a step. The wait for other ranks is one line, with no place."""

    place: str
    # This is INPUT, COMPUTE, IO or "wait" (for other ranks).
    kind: str
    share: float


@dataclass(frozen=True)
class Training:
    """The leader's figures for the whole job."""

    # All attempts are summed, so a step that is repeated after a restart counts twice.
    steps: int = 0
    seconds: Seconds = field(default_factory=Seconds)
    stragglers: tuple[Straggler, ...] = ()
    basis: str = UPDATES
    starvation: Starvation | None = None
    stretches: tuple[Stretch, ...] = ()
    lateness: tuple[Lateness, ...] = ()
    attempts: tuple[AttemptSteps, ...] = ()
    # These two are about the latest steps.
    lines: tuple[Line, ...] = ()
    recent_step_time: float = 0.0

    @property
    def pace(self) -> float:
        return self.recent_step_time or self.step_time

    @property
    def step_time(self) -> float:
        """The mean seconds of a step, including its input and excluding pauses."""
        return self.seconds.stepping / (self.steps or 1)


@dataclass(frozen=True)
class Memory:
    """A host's memory over time, in bytes."""

    total: int
    # Times are seconds since the host began. `used` has the peak since the previous time.
    times: tuple[float, ...] = ()
    used: tuple[int, ...] = ()
    # Those are of the whole machine. The job itself used `own` at the same times, and had `limit`.
    own: tuple[int, ...] = ()
    limit: int = 0


@dataclass(frozen=True)
class Gpu:
    """One GPU's load and memory over time. `index` is the host's own number for the GPU."""

    index: int
    total: int
    # Times are seconds since the host began. Since the previous time, a kernel ran for the share
    # `load` of the time, and at most `used` bytes were in use.
    times: tuple[float, ...] = ()
    load: tuple[float, ...] = ()
    used: tuple[int, ...] = ()


@dataclass(frozen=True)
class Finding:
    """A problem in a running job. `kind` is a key of a table in `metrics.findings`."""

    kind: str
    # Both are None if the finding is about the whole job.
    rank: int | None
    host: str | None
    # The job had made this many steps when the problem was found.
    step: int
    message: str


@dataclass(frozen=True)
class RankStatus:
    """Where a rank of the latest launch was when its host last looked. None means unknown."""

    rank: int
    # This is "running", "waiting" (for other ranks), "not answering", "failed" or "exited".
    state: str
    place: str = ""
    step: int | None = None
    # The step ended this many seconds after the host began.
    stepped_at: float | None = None
    # The bytes include those of the rank's data-loader workers and other children.
    memory: int | None = None
    gpu_load: float | None = None


@dataclass(frozen=True)
class StoredStall:
    """A stall that the log has explained. `since` is in seconds since the host began."""

    since: float
    cause: StoredCause


@dataclass(frozen=True)
class Record:
    format: int
    version: str
    job: str
    host: str
    hosts: tuple[str, ...]
    instance_type: str
    # This is Unix time, by the host's own clock.
    started: float
    plan: PlanSummary | None = None
    phases: tuple[StoredPhase, ...] = ()
    # The verdict is None while the job runs, and stays so if the host is killed.
    verdict: StoredVerdict | None = None
    # `progress=false` leaves the rest empty. Only the leader has `training` and `findings`.
    training: Training | None = None
    memory: Memory | None = None
    gpus: tuple[Gpu, ...] = ()
    findings: tuple[Finding, ...] = ()
    # The rest says how a job is while it runs. `updated` is Unix time, and 0 in older records.
    updated: float = 0.0
    ranks: tuple[RankStatus, ...] = ()
    stall: StoredStall | None = None

    @property
    def seconds(self) -> float:
        """The host had run for this long when it wrote the record."""
        return self.phases[-1].end if self.phases else 0.0

    @property
    def written_at(self) -> float:
        return self.updated or self.started + self.seconds
