"""The record that each host leaves of a job, in `output/data/trainlaunch/HOST.json`.

Users keep these, so every later release must read them. Add fields only with defaults; for any
other change, here or in the types used here, raise FORMAT and migrate.
"""

from dataclasses import dataclass, field

from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.training import Finding, Gpu, Memory, Training
from trainlaunch.diagnose.verdict import Verdict

FORMAT = 1
FOLDER = "trainlaunch"


@dataclass(frozen=True)
class Phase:
    # "join", "prepare", a plan's stage such as "preflight" or "train", or "linger".
    name: str
    # Seconds since this host began.
    start: float
    end: float
    # For a launch: its number within its stage, how it ended, and this host's ranks if it failed.
    attempt: int = 0
    verdict: Verdict | None = None
    ranks: tuple[RankState, ...] = ()


@dataclass(frozen=True)
class PlanSummary:
    runner: str
    why: str
    local_ranks: int
    world_size: int
    command: tuple[str, ...]
    engine: tuple[str, ...] = ()
    # Without the variables of SageMaker's contract.
    env: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Record:
    format: int
    version: str
    job: str
    host: str
    hosts: tuple[str, ...]
    instance_type: str
    # Unix time, by this host's own clock.
    started: float
    plan: PlanSummary | None = None
    phases: tuple[Phase, ...] = ()
    # None until the job has ended, and for ever if the host was killed.
    verdict: Verdict | None = None
    # None of these is kept with `progress=false`. Only the leader has `training` and `findings`.
    training: Training | None = None
    memory: Memory | None = None
    gpus: tuple[Gpu, ...] = ()
    findings: tuple[Finding, ...] = ()
