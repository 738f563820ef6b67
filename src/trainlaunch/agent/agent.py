"""The course of a job on one host: join, prepare, launch, linger, tell."""

import asyncio
import logging
import secrets
import signal
import time
from dataclasses import replace

from trainlaunch.background import any_of, in_background
from trainlaunch.coordinator.messages import Done
from trainlaunch.coordinator.transport.names import resolve_hosts
from trainlaunch.coordinator.neighbours import Neighbours
from trainlaunch.cluster.team import JobEnded, Team
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.diagnose.reason import reason, summary
from trainlaunch.diagnose.stages import in_stage
from trainlaunch.diagnose.verdict import Verdict, judge_failure
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import MASKED, Redactor
from trainlaunch.inrank.keeper import end_with_parent
from trainlaunch.runners import choose_runner
from trainlaunch.runners.plan import Plan
from trainlaunch.startup import FORWARDED_SIGNALS, STOP_SIGNALS
from trainlaunch.agent.banner import announce
from trainlaunch.compile_cache.cache import CompileCache
from trainlaunch.supervise.context import Context
from trainlaunch.process.inherited import outlast_log_readers
from trainlaunch.agent.intermediate import IntermediateSync
from trainlaunch.agent.journal import Journal
from trainlaunch.process.keepers import Keepers
from trainlaunch.agent.launch import Launch
from trainlaunch.process.linger import Linger
from trainlaunch.runners.mpi.chores import meet
from trainlaunch.agent.outcome import Outcome, log_outcome
from trainlaunch.process.output import Console
from trainlaunch.agent.prepare import prepare
from trainlaunch.monitor.probes import Probes
from trainlaunch.process.scratch import make_scratch, remove_scratch, restore_scratch
from trainlaunch.stages.precompile.output_rollback import shielding
from trainlaunch.warm.template import Template

log = logging.getLogger("trainlaunch")

_NEIGHBOURS_ANSWER = 2.0
# For the log, after a stop whose grace has run out.
_LAST_WORDS = 5.0


class Supervisor:
    def __init__(self, job: Job, console: Console, redact: Redactor, outcome: Outcome) -> None:
        run = job.placement.local_run or secrets.token_hex(8)
        address = f"trainlaunch-{run}/{job.hosts.index(job.host)}"
        self._job = job
        self._console = console
        self._outcome = outcome
        self._team = Team(job, redact)
        keepers, scratch = Keepers(address, console), make_scratch(job.paths.base)
        self._context = Context(
            job=job,
            redact=redact,
            team=self._team,
            neighbours=Neighbours(job),
            keepers=keepers,
            template=Template(job, keepers, scratch),
            probes=Probes(address),
            scratch=scratch,
        )
        self._sync = IntermediateSync(self._context)
        self._cache = CompileCache(self._context)
        self._shares_fate = choose_runner(job)[0] != "process"
        self._among_neighbours = len(job.peers) > 1 and not self._shares_fate
        self._launch: Launch | None = None
        self._stage = "train"
        self._journal = Journal(job, redact)
        self._failed_attempts: list[Verdict] = []
        self._interrupted = False

    async def run(self) -> int:
        context = self._context
        try:
            self._heed_signals()
            await context.keepers.open()
            await context.probes.open()
            verdict = await self._run_job()
        except JobEnded as end:
            verdict = end.verdict
        except Exception as error:
            cause = cause_of_error(error, self._job.host).cleaned(context.redact)
            self._team.trouble(cause)
            verdict = judge_failure([cause], [])
        verdict = in_stage(await self._consult_neighbours(verdict), self._stage)
        why = reason(verdict, self._attempt, self._failed_attempts)
        # First, as a slow log can hold up all that follows until the platform kills us.
        self._outcome.write(verdict, why)
        self._journal.close(verdict)
        if self._launch:
            await self._launch.close()
        await self._team.leave()
        log_outcome(verdict, why)
        restore_scratch(context.scratch)
        await self._cache.close(self._time_to_linger())
        await self._sync.drain(self._time_to_linger())
        await self._leave_neighbours(verdict)
        await context.keepers.close()
        context.leftovers.close()
        remove_scratch(context.scratch)
        await self._deliver_output(verdict)
        return verdict.exit_code

    async def _deliver_output(self, verdict: Verdict) -> None:
        team, grace = self._team, self._job.settings.stop_grace

        def out_of_time() -> bool:
            late = team.stop and time.monotonic() > team.stopped_at + grace + _LAST_WORDS
            return bool(late) or self._context.hurry.is_set()

        if loss := await in_background(lambda: self._console.deliver(grace, out_of_time)):
            # The log may be the very thing that is stuck.
            self._outcome.add(verdict, loss)
            self._journal.close(replace(verdict, aftermath=f"{verdict.aftermath} {loss}".strip()))
        await in_background(lambda: outlast_log_readers(grace, out_of_time))

    async def _run_job(self) -> Verdict:
        job, team = self._job, self._team
        start = time.monotonic()
        self._journal.begin("join")
        await self._context.template.start_early()
        resolving = asyncio.ensure_future(resolve_hosts(job))
        await team.do(resolving)
        if len(job.peers) > 1 and self._shares_fate:
            time_left = job.settings.join_timeout - (time.monotonic() - start)
            await team.join(resolving.result(), time_left)
        elif self._among_neighbours:
            self._context.neighbours.meet(resolving.result())

        self._journal.begin("prepare")
        preparing = asyncio.ensure_future(self._prepare())
        await team.do(preparing)
        plans = preparing.result()
        main = next(plan for plan in reversed(plans) if plan.stage != "compilation")
        announce(job, main)
        self._journal.planned(main)
        for plan in plans:
            if not (verdict := await self._run_stage(plan)).completed:
                break
        return verdict

    async def _prepare(self) -> tuple[Plan, ...]:
        await self._sync.start()
        plans = await self._cache.open(await prepare(self._context))
        await self._context.template.start(plans[-1])
        return plans

    async def _run_stage(self, plan: Plan) -> Verdict:
        if plan.stage != self._stage:
            log.info("Starting the %s.", "script" if plan.stage == "train" else plan.stage)
        self._stage = plan.stage
        # Before the script, even hosts under the plain runner wait for each other.
        self._context.neighbours.heed(None if plan.stage == "train" else self._team.trouble)
        async with shielding(self._context, plan):
            verdict = await self._run_plan(plan)
            if self._launch and plan.shielded:
                await self._launch.close()
        return verdict

    async def _run_plan(self, plan: Plan) -> Verdict:
        while True:
            launch, verdict = await self._launch_once(plan)
            verdict, undisturbed = await self._linger(plan, launch, verdict)
            worth_it = plan.watched and verdict.cause and verdict.cause.retry and not verdict.stop
            spent = len(self._failed_attempts) == self._job.settings.max_restarts
            if spent or not (worth_it and undisturbed):
                return verdict
            text = summary(verdict, self._attempt)
            log.warning("%s\n  Restarting all ranks.", text, extra=MASKED)
            self._failed_attempts.append(verdict)
            self._outcome.clear()

    async def _launch_once(self, plan: Plan) -> tuple[Launch, Verdict]:
        if self._launch:
            await self._launch.close()
        restarts = len(self._failed_attempts)
        self._journal.begin(plan.stage, restarts + 1)
        self._launch = launch = Launch(self._context, plan, restarts)
        await meet(self._context, plan)
        verdict = (await self._team.attempt(launch.run())).verdict
        self._journal.judged(verdict, launch.states if verdict.cause else ())
        return launch, verdict

    @property
    def _attempt(self) -> str:
        most = self._job.settings.max_restarts + 1
        counts = most > 1 and self._launch and self._stage == "train"
        return f"attempt {len(self._failed_attempts) + 1} of {most}" if counts else ""

    async def _linger(self, plan: Plan, launch: Launch, verdict: Verdict) -> tuple[Verdict, bool]:
        """Wait for background children. Also say whether that passed with no stop or lost host."""

        async def wait() -> Done:
            linger = Linger(self._context, launch.ranks, failed=verdict.cause is not None)
            return Done(killed=await linger.run())

        if verdict.exit_code == 0:
            self._journal.begin("linger")
        lingered = (await self._team.attempt(wait())).verdict
        if plan.mpi:
            # One mpirun spans all hosts, so none may end its processes until it is gone.
            ended = (await self._team.attempt(launch.end_engine())).verdict
            lingered = replace(ended, killed=lingered.killed) if lingered.completed else lingered
        # Once the script has succeeded on every rank, nothing takes that back.
        if lingered.cause and self._stage != "train" and not verdict.cause:
            return lingered, False
        if lingered.killed or verdict.cause:
            stop = verdict.stop or (lingered.stop if self._stage == "train" else "")
            verdict = replace(verdict, stop=stop, killed=verdict.killed + lingered.killed)
        return verdict, lingered.completed

    def _time_to_linger(self) -> float:
        settings, team = self._job.settings, self._team
        grace_left = team.stopped_at + settings.stop_grace - time.monotonic()
        return max(0, min(settings.linger, grace_left)) if team.stop else settings.linger

    async def _consult_neighbours(self, verdict: Verdict) -> Verdict:
        neighbours = self._context.neighbours
        if verdict.cause and verdict.cause.is_secondary and self._among_neighbours:
            await any_of(neighbours.has_cause, timeout=_NEIGHBOURS_ANSWER)
        if verdict.cause and verdict.cause.is_secondary and neighbours.cause:
            return replace(verdict, cause=neighbours.cause)
        if verdict.cause:
            neighbours.share(verdict.cause)
        return verdict

    async def _leave_neighbours(self, verdict: Verdict) -> None:
        job, neighbours = self._job, self._context.neighbours
        neighbours.finished()
        if self._among_neighbours and job.in_sdk_local_mode and verdict.completed:
            log.info("Waiting for the other hosts, as local mode stops all when one exits.")
            await any_of(neighbours.all_finished, self._team.stopped, timeout=job.settings.linger)
        await neighbours.leave()

    def _heed_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self._stop, number)
        for number in FORWARDED_SIGNALS:
            loop.add_signal_handler(number, self._forward, number)
        if self._job.placement.parent:
            end_with_parent(self._job.placement.parent, signal.SIGHUP)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _stop(self, number: signal.Signals) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                self._context.hurry.set()
            self._interrupted = True
        self._team.request_stop(number.name)

    def _forward(self, number: signal.Signals) -> None:
        if self._launch:
            self._launch.forward(number)
