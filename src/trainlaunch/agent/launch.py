"""Runs a Plan once on this host: the engine, and the ranks that it starts."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from trainlaunch.background import all_of, any_of, in_background
from trainlaunch.coordinator.messages import Done, Gone
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.failure import cause_of_error, explain_engine
from trainlaunch.runners.plan import KEEPER, Plan
from trainlaunch.process import signals
from trainlaunch.agent.blocked import BlockedRanks
from trainlaunch.supervise.context import Context
from trainlaunch.agent.failures import Failures
from trainlaunch.process.keepers import KILL_TIMEOUT, Process
from trainlaunch.process.linger import Linger
from trainlaunch.monitor.rank import Rank
from trainlaunch.process.scratch import require_scratch
from trainlaunch.monitor.watch import Watch
from trainlaunch.agent.wind_down import WindDown
from trainlaunch.process.writing import Kills, any_changed

log = logging.getLogger("trainlaunch")

_OUT_OF_GRACE = "it was still running after stop_grace"
# A folder that takes longer to search is given the benefit of the doubt.
_SEARCH_TIMEOUT = 3.0
_LAST_WORDS = 0.5


class Launch:
    def __init__(self, context: Context, plan: Plan, restarts: int = 0) -> None:
        self.ranks: list[Rank] = []
        self._context = context
        self._job = context.job
        self._plan = plan
        self._restarts = restarts
        self._step = context.team.step
        self._others = set(context.keepers.processes)
        self._engine: Process | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._all_ended = asyncio.Event()
        self._over = False
        self._failures = Failures(context, plan)
        self._watch = Watch(context, plan, self.ranks)
        self._kills = Kills(context.job.host, context.redact)
        self.states: tuple[RankState, ...] = ()

    async def run(self) -> Done:
        self._step = self._context.team.step
        self._step.has_ranks = True
        plan, halted = self._plan, self._step.halted
        if plan.watched:
            # It outlasts this host's ranks, as the leader may still ask where they are.
            self._spawn(self._watch.keep_watch())
            self._context.team.still_trains = self._watch.still_trains
        if plan.deadline:
            self._spawn(self._enforce_deadline(plan.deadline))
        self._spawn(self._failures.answer_neighbours(self.ranks))
        if plan.engine and not halted.is_set():
            scratch = self._context.scratch
            self._engine = await self._context.keepers.start(
                plan.engine,
                plan.engine_environment(self._job.environ),
                plan.cwd if plan.engine == KEEPER else require_scratch(scratch, plan.runner),
                await self._warm_keeper(),
            )
            self._spawn(self._watch_engine(self._engine))
        admitting = self._spawn(self._admit_ranks())
        if plan.local_ranks:
            await any_of(self._all_ended, halted)
        admitting.cancel()
        if not self._all_ended.is_set():
            await self._halt()
        elif plan.await_engine and self._engine and not self._failures.causes:
            linger = Linger(self._context, self.ranks, failed=False)
            self._kills.notes += await linger.run()
            for rank in self.ranks:
                rank.process.release()
            await any_of(self._engine.exited, halted)
            if self._engine.status:
                self._context.team.trouble(self._engine_failure(self._engine))
        self._over = True
        if plan.watched and not self.states:
            self.states = await self._watch.states(with_lines=True)
        return replace(
            self._failures.summary(self.ranks),
            states=self._surviving_states(),
            killed=tuple(self._kills.notes),
            wrote=await self._wrote_since_stop(),
        )

    def forward(self, number: signal.Signals) -> None:
        running = filter(None, (rank.process.handle for rank in self.ranks if rank.running))
        count = sum(signals.forward(process, number) for process in running)
        log.info("Passed %s on to the %d process(es) that handle it.", number.name, count)

    async def end_engine(self) -> None:
        """The engine goes first, so that it has no chance to complain of its ranks."""
        for task in self._tasks:
            task.cancel()
        if self._engine:
            self._engine.signal(signal.SIGKILL)

    async def close(self) -> None:
        keepers = self._context.keepers
        await self.end_engine()
        await keepers.end([process for process in keepers.processes if process not in self._others])
        while not keepers.arrivals.empty():
            keepers.arrivals.get_nowait()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def check(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self._context.team.trouble(cause_of_error(error, self._job.host))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        self._tasks.add(task)
        return task

    async def _admit_ranks(self) -> None:
        while len(self.ranks) < self._plan.local_ranks:
            cold = await self._context.keepers.arrivals.get()
            # Beside a warm keeper, the engine's own only holds the rank's place.
            process = await self._warm_keeper() or cold
            process.keeper_env = cold.keeper_env
            rank = Rank(int(process.keeper_env[self._plan.rank_variable]), process)
            self.ranks.append(rank)
            self._spawn(self._run_rank(rank))

    async def _warm_keeper(self) -> Process | None:
        return await self._context.template.keeper() if self._plan.warm else None

    def _environment(self, rank: Rank) -> dict[str, str]:
        env = self._plan.rank_environment(self._job.environ, rank.process.keeper_env)
        if self._plan.watched:
            env["TORCHELASTIC_RESTART_COUNT"] = str(self._restarts)
            env["TORCHELASTIC_MAX_RESTARTS"] = str(self._job.settings.max_restarts)
        probes = self._context.probes
        return env | probes.variables(rank.number, env["PYTHONPATH"], self._plan)

    async def _run_rank(self, rank: Rank) -> None:
        context, process = self._context, rank.process
        prefix = f"[{self._job.host} rank {rank.number}] " if self._job.settings.log_prefix else ""
        context.probes.owners[rank.number] = rank.probe
        try:
            env = self._environment(rank)
            await context.keepers.run(
                process, self._plan.script, env, self._plan.cwd, prefix=prefix
            )
            await any_of(process.exited, rank.crashed)
            if rank.running and not rank.terminated:
                await self._follow_crash(rank)
            await process.exited.wait()
            await rank.outlast_shell()
            if rank.status:
                await rank.last_words()
                self._failures.note(rank)
        finally:
            rank.ended.set()
            if self._plan.watched and not self._over:
                context.team.send(Gone(ended=(rank.number,)))
            if sum(other.ended.is_set() for other in self.ranks) == self._plan.local_ranks:
                self._all_ended.set()

    async def _follow_crash(self, rank: Rank) -> None:
        """Tell the others at once, unless an excepthook may have chosen to exit with 0."""
        if rank.probes[rank.process.pid].failing:
            self._failures.note(rank)
        if not await any_of(rank.process.exited, timeout=self._job.settings.stop_grace):
            rank.kill(self._kills, _OUT_OF_GRACE)

    async def _enforce_deadline(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self._over:
            return
        state = "are still running" if self.ranks else "never started"
        headline = f"The {self._plan.stage} did not end within {seconds:g} s: its ranks {state}."
        self._context.team.trouble(Cause(headline, self._job.host))

    async def _watch_engine(self, engine: Process) -> None:
        await engine.exited.wait()
        if not (self._over or self._all_ended.is_set() or self._step.halted.is_set()):
            await engine.drain(_LAST_WORDS)
            self._context.team.trouble(self._engine_failure(engine))

    def _engine_failure(self, engine: Process) -> Cause:
        return explain_engine(
            self._plan.runner,
            self._job.host,
            engine.status or 0,
            engine.output(),
            ranks_were_running=bool(self.ranks) and not self._all_ended.is_set(),
        )

    async def _halt(self) -> None:
        failure, context = self._step.halt, self._context
        if failure and self._plan.watched:
            self.states = await self._watch.last_states(hung=failure.cause.hung)
            blocked = BlockedRanks(context, self._plan, self.ranks, self._watch, self._kills)
            self._spawn(blocked.kill())
        wind_down = WindDown(context, self._plan, self._kills)
        for rank in self.ranks:
            self._spawn(wind_down.terminate(rank, failure=bool(failure)))
        ending = asyncio.ensure_future(all_of(*(rank.ended for rank in self.ranks)))
        hurry = asyncio.ensure_future(context.hurry.wait())
        grace = self._job.settings.stop_grace
        await asyncio.wait([ending, hurry], timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        hurry.cancel()
        why = "a second SIGINT came" if context.hurry.is_set() else _OUT_OF_GRACE
        for rank in self.ranks:
            rank.kill(self._kills, why)
        await asyncio.wait([ending], timeout=KILL_TIMEOUT)

    def _surviving_states(self) -> tuple[RankState, ...]:
        """An exception that its rank has outlived is nobody's business."""
        fine = {rank.number for rank in self.ranks if rank.has_moved_on}
        return tuple(replace(s, handling="") if s.rank in fine else s for s in self.states)

    async def _wrote_since_stop(self) -> bool:
        team, paths = self._context.team, self._job.paths
        if not team.stop or self._step.halt:
            return False
        folders = (paths.model, paths.checkpoints)
        search = in_background(lambda: any_changed(folders, team.stopped_at_file_time))
        await asyncio.wait([search], timeout=_SEARCH_TIMEOUT)
        return not search.done() or search.result()
