"""What to start on one host, as data. `plan` prints this object and `train` runs it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from trainlaunch.job.job import Job
from trainlaunch.job.runner_table import RUNNERS, Runner
from trainlaunch.probe import keeper
from trainlaunch.process.keepers import Keepers
from trainlaunch.source.entry import Entry

# Variables with this prefix pass between our own processes. Scripts do not get them.
PRIVATE = "_TRAINLAUNCH_"
KEEPER = keeper.COMMAND
TRAINING = "train"

# These two paths are in the scratch folder, which is mpirun's working folder.
AGENT = "ssh/agent"
SHARED_MEMORY = "shm"
# Under this key, the survey names the library that makes gethostname() give the host's job name.
HOSTNAME_LIBRARY = "hostname library"
_OWN_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PMIX_", "PRTE_")


@dataclass(frozen=True)
class MpiLaunch:
    """The part of a Plan that only Open MPI needs."""

    # mpirun reaches these hosts over ssh, and they run this server.
    remote_hosts: tuple[str, ...]
    sshd: str
    # In a local run Open MPI sees one machine, and this host's ranks begin here.
    first_rank: int | None = None

    def rank_variables(self, keeper: Mapping[str, str], hidden: Collection[str]) -> dict[str, str]:
        """Pass a keeper's variables on to its rank, but of the `hidden` ones only Open MPI's."""
        taken = {
            name: value
            for name, value in keeper.items()
            if name not in hidden or name.startswith(_OWN_PREFIXES)
        }
        rank = keeper["OMPI_COMM_WORLD_RANK"]
        if self.first_rank is not None:
            taken["OMPI_COMM_WORLD_LOCAL_RANK"] = str(int(rank) - self.first_rank)
        return taken | {"RANK": rank, "LOCAL_RANK": taken["OMPI_COMM_WORLD_LOCAL_RANK"]}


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
    # This private folder is removed when the job ends.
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
    # The hosts of its process group, in rank order, and how many ranks run here and in all.
    hosts: tuple[str, ...]
    local_ranks: int
    world_size: int

    # Each rank's command. `env` goes on top of the container's environment, less `unset`.
    script: tuple[str, ...]
    cwd: Path
    env: Mapping[str, Variable]
    unset: tuple[str, ...] = ()
    # Where the ranks' commands differ, these replace `script`, by rank.
    own_scripts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # This command starts the ranks' keepers. It is empty where another host's launcher does that.
    launcher: tuple[str, ...] = KEEPER
    launcher_env: Mapping[str, str] = field(default_factory=dict)
    # The variable in which the launcher tells each keeper its rank.
    rank_variable: str = "RANK"
    # The launcher has work to do after the ranks, and its exit status counts.
    await_launcher: bool = False
    mpi: MpiLaunch | None = None
    # This is set if the launcher is the user's own torchrun command, which may send the ranks'
    # output to files. After its first rendezvous, these options replace the user's.
    rejoin: Mapping[str, object] | None = None

    # The ranks are watched for hangs, and may be restarted.
    watched: bool = False
    checks_order: bool = False
    # The launcher and the ranks fork from a process that has imported torch.
    warm: bool = False
    # The next attempt's ranks do their imports while this one runs.
    gets_ready: bool = False

    # Plans that come before the training itself are named for what they do.
    stage: str = TRAINING
    # After so many seconds, the launch counts as failed.
    deadline: float | None = None
    # When the launch ends, these folders are put back as they were, except for the caches in them.
    rolled_back: tuple[Path, ...] = ()
    not_rolled_back: tuple[Path, ...] = ()
    why: str = ""
    # These programs and Python packages must be there. Each maps to the way to get it.
    required_programs: Mapping[str, str] = field(default_factory=dict)
    required_packages: Mapping[str, str] = field(default_factory=dict)
    required_releases: Mapping[str, Releases] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @cached_property
    def code_folder(self) -> str:
        """The ranks' stack frames name the folder with its links resolved."""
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

    def launcher_environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {**self._kept(inherited), **self.launcher_env}

    def rank_environment(
        self, inherited: Mapping[str, str], from_launcher: Mapping[str, str]
    ) -> dict[str, str]:
        added = {
            name: value for name, value in from_launcher.items() if not name.startswith(PRIVATE)
        }
        if self.mpi:
            added = self.mpi.rank_variables(added, hidden={*inherited, *self.launcher_env})
        ours = {name: variable.value for name, variable in self.env.items()}
        return self.environment(inherited) | added | ours

    def _kept(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in inherited.items() if name not in self.unset}


Planner = Callable[[Request], Plan]


@dataclass(frozen=True)
class Site:
    """What the hooks of one attempt work with."""

    job: Job
    plan: Plan
    scratch: Path
    # Processes that are started through these keepers end with the attempt.
    keepers: Keepers
    # This is closed when the attempt is over.
    leftovers: ExitStack
    # These are set when the launch is cut short, when it has ended on all hosts, and on a stop.
    halted: asyncio.Event
    judged: asyncio.Event
    stopped: asyncio.Event
    # The hooks so far have returned these, by host. The leader has every host's facts, and the
    # others have only the leader's.
    facts: dict[str, dict[str, str]] = field(default_factory=dict)


Hook = Callable[[Site], Awaitable[dict[str, str] | None]]


@dataclass(frozen=True)
class Hooks:
    """Work that a runner or a stage adds around a launch, by name and in order.

    Each hook is a phase on all hosts. Those `after` always run, once its processes are gone.
    """

    before: Mapping[str, Hook] = field(default_factory=dict)
    after: Mapping[str, Hook] = field(default_factory=dict)

    def around(self, inner: "Hooks") -> "Hooks":
        return Hooks({**self.before, **inner.before}, {**inner.after, **self.after})
