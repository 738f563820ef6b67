"""Starts the launcher and the ranks of a launch, cold or warm, and ends all that they started."""

import asyncio
from collections.abc import Mapping

import psutil

from trainlaunch.diagnose.cause import Cause
from trainlaunch.hardware.memory import oom_kills
from trainlaunch.job.job import Job
from trainlaunch.probe import as_main, bootstrap, quick_exit
from trainlaunch.process.keepers import Process
from trainlaunch.process.scratch import require_scratch
from trainlaunch.ranks.meters import Meters
from trainlaunch.ranks.probes import ProbeServer
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Rank
from trainlaunch.restart.warm.ready import RankCommand, ReadyRanks
from trainlaunch.runners.plan import KEEPER, Plan
from trainlaunch.supervisor.head_start import HeadStart


class Starter:
    """Serves one launch at a time, and keeps what has been started ahead for the next."""

    def __init__(self, job: Job, head_start: HeadStart) -> None:
        # These are the present launch's meters, if its steps are counted.
        self.meters: Meters | None = None
        self._job = job
        self._head_start = head_start
        self._keepers = head_start.keepers
        self._probes = ProbeServer(self._keepers.address)
        self._ready: ReadyRanks | None = None
        # If the present launch may be restarted, a failure starts its next launcher at once.
        self._restartable: Plan | None = None
        self._next_launcher: asyncio.Task[None] | None = None
        # These processes were there before the launch, and outlast it. It is None between launches.
        self._others: set[Process] | None = None

    async def open(self) -> None:
        await self._probes.open()

    def begin(self) -> None:
        self._others = self._in_use()

    async def end(self) -> None:
        """Kill all that was started since `begin`."""
        keepers, others = self._keepers, self._others
        self._restartable = None
        if self._ready:
            await self._ready.hurry()
        if self._next_launcher:  # If it fails, the launch tries again and says why.
            await asyncio.gather(self._next_launcher, return_exceptions=True)
            self._next_launcher = None
        if others is not None:
            await keepers.end(list(self._in_use() - others))
            self._others = None
        while not keepers.arrivals.empty():
            keepers.arrivals.get_nowait()

    def spare(self, children: list[psutil.Process]) -> None:
        """Let these outlive the job."""
        self._keepers.spared += children

    def release(self, process: Process) -> None:
        process.release(self._keepers.spared)

    def note_failure(self, cause: Cause) -> None:
        plan, self._restartable = self._restartable, None
        if self._ready:
            self._ready.note_failure()
        elif plan and cause.retry:  # torchrun's import then overlaps with the end of the ranks.
            self._next_launcher = asyncio.create_task(self._head_start.launcher.start(plan))

    def oom_kills(self) -> int | None:
        """Return the kernel's count of kills for memory, leaving out those of ready ranks."""
        kills = oom_kills()
        return kills and kills - (self._ready.oom_victims if self._ready else 0)

    async def start_launcher(self, plan: Plan, attempt: int) -> Process:
        job, scratch, early = self._job, self._head_start.scratch, self._head_start.launcher
        if plan.gets_ready and not self._ready:
            self._ready = ReadyRanks(job, plan, self._keepers, early, scratch)
        return await early.run(plan, attempt) or await self._keepers.start(
            plan.launcher,
            plan.launcher_environment(job.environ),
            plan.cwd if plan.launcher == KEEPER else require_scratch(scratch, plan.runner),
            await self._warm_keeper(plan),
        )

    async def next_rank(self, plan: Plan, attempt: int) -> Rank:
        """Wait until the launcher has started one more keeper."""
        cold = await self._keepers.arrivals.get()
        number = int(cold.keeper_env[plan.rank_variable])
        ready = self._ready and await self._ready.take(
            number, self._environment(plan, number, cold.keeper_env, attempt)
        )
        # A ready or forked rank has a keeper of its own. The launcher's then only holds the place.
        process = ready or await self._warm_keeper(plan) or cold
        process.keeper_env = cold.keeper_env
        if plan.rejoin:
            process.files = cold.keepers_files()
            process.divert()  # A ready rank has its pipes already.
        return Rank(number, process)

    async def start_rank(self, plan: Plan, tree: ProcessTree, attempt: int) -> None:
        job, number, process = self._job, tree.entry.number, tree.entry.process
        env = self._environment(plan, number, process.keeper_env, attempt)
        self._probes.measure = self.meters.hear if self.meters else None
        self._probes.owners[number] = tree
        prefix = f"[{job.host} rank {number}] " if job.settings.log_prefix else ""
        restart = (*plan.script_of(number), *job.settings.restart_args)
        if not (self._ready and self._ready.go(number, env)):
            script = restart if attempt > 1 else plan.script_of(number)
            command = script if process.is_fork else as_main.cold_command(script, env)
            await self._keepers.run(process, command, env, plan.cwd, prefix=prefix)
        if plan.watched and attempt <= job.settings.max_restarts:
            self._restartable = plan
        if self._ready and attempt <= job.settings.max_restarts:
            next_env = self._environment(plan, number, process.keeper_env, attempt + 1)
            self._ready.expect(tree.entry, RankCommand(restart, next_env, prefix))

    def _environment(
        self, plan: Plan, number: int, from_launcher: Mapping[str, str], attempt: int
    ) -> dict[str, str]:
        job = self._job
        env = plan.rank_environment(job.environ, from_launcher)
        if plan.watched:
            env["TORCHELASTIC_RESTART_COUNT"] = str(attempt - 1)
            env["TORCHELASTIC_MAX_RESTARTS"] = str(job.settings.max_restarts)
        if self._ready:
            env[quick_exit.VARIABLE] = str(self._ready.failure_mark)
        if not job.settings.probe:
            return env
        duties = bootstrap.CHECK_ORDER * plan.checks_order
        if self.meters:
            duties += bootstrap.COUNT_STEPS
            duties += bootstrap.LOOK_FOR_NAN * (job.settings.on_nan != "ignore")
        return env | self._probes.variables(number, env.get("PYTHONPATH", ""), duties)

    def _in_use(self) -> set[Process]:
        return {process for process in self._keepers.processes if not process.is_standby}

    async def _warm_keeper(self, plan: Plan) -> Process | None:
        return await self._head_start.fork_server.keeper() if plan.warm else None
