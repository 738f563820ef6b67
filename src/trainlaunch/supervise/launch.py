"""Runs a Plan once on this host: the engine, and the ranks that it starts."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from trainlaunch.background import all_of, any_of
from trainlaunch.cluster.messages import Done
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.failure import cause_of_error, explain_engine
from trainlaunch.runners.plan import Plan
from trainlaunch.supervise import signals
from trainlaunch.supervise.context import Context
from trainlaunch.supervise.failures import Failures
from trainlaunch.supervise.keepers import KILL_TIMEOUT, Process
from trainlaunch.supervise.linger import linger
from trainlaunch.supervise.rank import Rank
from trainlaunch.supervise.watch import Watch

log = logging.getLogger("trainlaunch")

# While others wait, a rank has this long to exit after its uncaught exception.
_EXIT_PATIENCE = 2.0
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
        self.states: tuple[RankState, ...] = ()

    async def run(self) -> Done:
        self._step = self._context.team.step
        plan, halted = self._plan, self._step.halted
        if plan.watched:
            # It outlasts this host's ranks, as the leader may still ask where they are.
            self._spawn(self._watch.keep_watch())
            self._context.team.still_trains = self._watch.still_trains
        if plan.deadline:
            self._spawn(self._enforce_deadline(plan.deadline))
        if plan.engine and not halted.is_set():
            self._engine = await self._context.keepers.start(
                plan.engine,
                plan.engine_environment(self._job.environ),
                self._context.scratch,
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
            await linger(self.ranks, self._job.settings.linger)
            for rank in self.ranks:
                rank.process.release()
            await any_of(self._engine.exited, halted)
            if self._engine.status:
                self._context.team.trouble(self._engine_failure(self._engine))
        self._over = True
        if plan.watched and not self.states:
            self.states = await self._watch.states(with_lines=True)
        return replace(self._failures.summary(self.ranks), states=self.states)

    def forward(self, number: signal.Signals) -> None:
        running = [rank for rank in self.ranks if rank.running]
        count = sum(signals.forward(rank.process.pid, number) for rank in running)
        log.info("Passed %s on to the %d process(es) that handle it.", number.name, count)

    async def close(self) -> None:
        keepers = self._context.keepers
        for task in self._tasks:
            task.cancel()
        # The engine goes first, so that it has no chance to complain of its ranks.
        if self._engine:
            self._engine.signal(signal.SIGKILL)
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
            if self._step.halted.is_set():
                rank.terminate()
            await any_of(process.exited, rank.crashed)
            await rank.finish_abort()
            if rank.running and not rank.terminated:
                self._failures.note(rank, 1)
                alone = self._plan.world_size == 1
                patience = self._job.settings.stop_grace if alone else _EXIT_PATIENCE
                if not await any_of(process.exited, timeout=patience):
                    rank.terminate()
            await process.exited.wait()
            await rank.outlast_shell()
            if rank.status:
                await rank.last_words()
                self._failures.note(rank, rank.status)
        finally:
            rank.ended.set()
            if sum(other.ended.is_set() for other in self.ranks) == self._plan.local_ranks:
                self._all_ended.set()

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
        failure = self._step.halt
        if failure and self._plan.watched:
            self.states = await self._watch.last_states(hung=failure.cause.hung)
            self._spawn(self._watch.end_blocked_ranks(hung=failure.cause.hung))
        for rank in self.ranks:
            if not rank.crashed.is_set():
                rank.terminate()
        ending = asyncio.ensure_future(all_of(*(rank.ended for rank in self.ranks)))
        hurry = asyncio.ensure_future(self._context.hurry.wait())
        grace = self._job.settings.stop_grace
        await asyncio.wait([ending, hurry], timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        hurry.cancel()
        for rank in self.ranks:
            rank.kill()
        await asyncio.wait([ending], timeout=KILL_TIMEOUT)
