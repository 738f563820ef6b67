"""What to start on one host, as data. `plan` prints this object and `train` runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from trainlaunch.inrank import keeper
from trainlaunch.job.job import Job
from trainlaunch.job.runner_table import RUNNERS, Runner
from trainlaunch.runners.mpi.launch import MpiLaunch
from trainlaunch.serial import KEY
from trainlaunch.source.entry import Entry

# Variables of this prefix are between our own processes. Scripts do not get them.
PRIVATE = "_TRAINLAUNCH_"
KEEPER = keeper.COMMAND
TRAINING = "train"


@dataclass(frozen=True)
class Variable:
    value: str
    why: str


@dataclass(frozen=True)
class Releases:
    """The releases of a package, as (major, minor), that can serve a purpose."""

    first: tuple[int, int]
    last: tuple[int, int] | None
    purpose: str
    remedy: str


@dataclass(frozen=True)
class Request:
    """What a runner plans from."""

    job: Job
    entry: Entry
    code: Path
    # A private folder, removed when the job ends.
    scratch: Path
    # What the runner's `survey` has found out about this host.
    survey: Mapping[str, str] = field(default_factory=dict)

    @property
    def script(self) -> tuple[str, ...]:
        return (*self.entry.argv, *self.job.arguments)


@dataclass(frozen=True)
class Plan:
    """One launch on one host."""

    runner: str
    # The hosts that share their fate, in rank order, and how many ranks run here and in all.
    hosts: tuple[str, ...]
    local_ranks: int
    world_size: int

    # Each rank's command. `env` goes on top of the container's environment, less `unset`.
    script: tuple[str, ...]
    cwd: Path
    env: Mapping[str, Variable]
    unset: tuple[str, ...] = ()
    # By rank, where the ranks' commands may differ.
    own_scripts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # What starts the keepers of the ranks; empty where another host's engine does.
    engine: tuple[str, ...] = KEEPER
    engine_env: Mapping[str, str] = field(default_factory=dict)
    # The variable in which the engine tells each keeper its rank.
    rank_variable: str = "RANK"
    # The engine has work to do after the ranks, and its exit status counts.
    await_engine: bool = False
    mpi: MpiLaunch | None = None
    # The engine is the user's own torchrun command, and may send the ranks' output to files. After
    # its first rendezvous, these options replace the user's.
    rejoin: Mapping[str, object] | None = None

    # The ranks are watched for hangs, and may be restarted.
    watched: bool = False
    checks_order: bool = False
    # The engine and the ranks fork from a process that has imported torch.
    warm: bool = False
    # The next attempt's ranks do their imports while this one runs.
    gets_ready: bool = False

    # Plans that come before the training itself are named for what they do.
    stage: str = TRAINING
    # Seconds after which the launch counts as failed.
    deadline: float | None = None
    # Folders that are put back as they were when the launch ends, and the caches in them.
    rolled_back: tuple[Path, ...] = field(default=(), metadata={KEY: "shielded"})
    not_rolled_back: tuple[Path, ...] = field(default=(), metadata={KEY: "unshielded"})
    why: str = ""
    # Programs and Python packages that must be there, each with how to get it.
    required_programs: Mapping[str, str] = field(
        default_factory=dict, metadata={KEY: "needs_programs"}
    )
    required_packages: Mapping[str, str] = field(
        default_factory=dict, metadata={KEY: "needs_packages"}
    )
    required_releases: Mapping[str, Releases] = field(
        default_factory=dict, metadata={KEY: "needs_releases"}
    )
    warnings: tuple[str, ...] = ()

    @cached_property
    def code_folder(self) -> str:
        """As the ranks' frames name it. The disk is asked only once."""
        return str(self.cwd.resolve())

    @property
    def abilities(self) -> Runner:
        return RUNNERS[self.runner]

    def script_of(self, rank: int) -> tuple[str, ...]:
        return self.own_scripts.get(str(rank), self.script)

    def without_variables_in(self, folder: Path) -> "Plan":
        inside = f"{folder}/"
        env = {name: v for name, v in self.env.items() if not v.value.startswith(inside)}
        return replace(self, env=env)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return self._kept(inherited) | {name: variable.value for name, variable in self.env.items()}

    def engine_environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {**self._kept(inherited), **self.engine_env}

    def rank_environment(
        self, inherited: Mapping[str, str], from_engine: Mapping[str, str]
    ) -> dict[str, str]:
        added = {name: value for name, value in from_engine.items() if not name.startswith(PRIVATE)}
        if self.mpi:
            added = self.mpi.rank_variables(added, hidden={*inherited, *self.engine_env})
        ours = {name: variable.value for name, variable in self.env.items()}
        return self.environment(inherited) | added | ours

    def _kept(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in inherited.items() if name not in self.unset}


Planner = Callable[[Request], Plan]
