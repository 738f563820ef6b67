"""Starts the engine and the ranks of a launch, cold or warm, and ends all that they started."""

from pathlib import Path

from trainlaunch.job.job import Job
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.meters import Meters
from trainlaunch.monitor.probes import ProbeServer
from trainlaunch.monitor.rank import Rank
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.process.scratch import require_scratch
from trainlaunch.runners.plan import KEEPER, Plan
from trainlaunch.warm.template import Template


class Starter:
    """For one launch at a time."""

    def __init__(self, job: Job, keepers: Keepers, template: Template, scratch: Path) -> None:
        # Of the present launch, if its steps are counted.
        self.meters: Meters | None = None
        self._job = job
        self._keepers = keepers
        self._template = template
        self._scratch = scratch
        self._probes = ProbeServer(keepers.address)
        # Those that were there before the launch, and outlast it. None between launches.
        self._others: set[Process] | None = None

    async def open(self) -> None:
        await self._probes.open()

    def begin(self) -> None:
        self._others = set(self._keepers.processes)

    async def end(self) -> None:
        """Kill all that was started since `begin`."""
        keepers, others = self._keepers, self._others
        if others is not None:
            await keepers.end([process for process in keepers.processes if process not in others])
            self._others = None
        while not keepers.arrivals.empty():
            keepers.arrivals.get_nowait()

    async def start_engine(self, plan: Plan) -> Process:
        return await self._keepers.start(
            plan.engine,
            plan.engine_environment(self._job.environ),
            plan.cwd if plan.engine == KEEPER else require_scratch(self._scratch, plan.runner),
            await self._warm_keeper(plan),
        )

    async def next_rank(self, plan: Plan) -> Rank:
        """Wait until the engine has started one more keeper."""
        cold = await self._keepers.arrivals.get()
        # Beside a warm keeper, the engine's own only holds the rank's place.
        process = await self._warm_keeper(plan) or cold
        process.keeper_env = cold.keeper_env
        return Rank(int(process.keeper_env[plan.rank_variable]), process)

    async def start_rank(self, plan: Plan, family: Family, attempt: int) -> None:
        job, rank = self._job, family.entry
        env = plan.rank_environment(job.environ, rank.process.keeper_env)
        if plan.watched:
            env["TORCHELASTIC_RESTART_COUNT"] = str(attempt - 1)
            env["TORCHELASTIC_MAX_RESTARTS"] = str(job.settings.max_restarts)
        self._probes.meters = self.meters
        env |= self._probes.variables(
            rank.number, env["PYTHONPATH"], checks_order=plan.checks_order
        )
        self._probes.owners[rank.number] = family
        prefix = f"[{job.host} rank {rank.number}] " if job.settings.log_prefix else ""
        await self._keepers.run(rank.process, plan.script, env, plan.cwd, prefix=prefix)

    async def _warm_keeper(self, plan: Plan) -> Process | None:
        return await self._template.keeper() if plan.warm else None
