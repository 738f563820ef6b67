"""Runs a Plan once on this host: the launcher, and the ranks that it starts.

The launcher starts one keeper for each rank, and we run the script below each keeper. Every such
process tree is followed to its end. A failure is reported at once, but the other ranks are shut
down only when the coordinator halts the launch.
"""

import asyncio
import logging
import math
import signal
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from trainlaunch.background import all_of, any_of, in_background
from trainlaunch.coordinator.messages import Done, Evidence, Gone, Inquiry, Registrations, Stalled
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import RankState, Registration
from trainlaunch.diagnose.failure import cause_of_error, explain_launcher
from trainlaunch.diagnose.stall import Stall
from trainlaunch.folders import any_changed
from trainlaunch.job.job import Job
from trainlaunch.process import signals
from trainlaunch.process.keepers import KILL_TIMEOUT, Process
from trainlaunch.process.linger import Linger
from trainlaunch.process.signals import KillLog, Stopping
from trainlaunch.ranks.missing_probes import MissingProbes
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Rank
from trainlaunch.ranks.status import ask_for_places, status_of
from trainlaunch.ranks.watch import Watch
from trainlaunch.record.format import RankStatus
from trainlaunch.runners.plan import TRAINING, Plan
from trainlaunch.startup import FINISH_SIGNAL
from trainlaunch.supervisor.failures import Failures
from trainlaunch.supervisor.reporter import Halting, Reporter
from trainlaunch.supervisor.shortages import Shortages
from trainlaunch.supervisor.shutdown import BlockedRanks, ShutdownContext, TreeShutdown
from trainlaunch.supervisor.starter import Starter

log = logging.getLogger("trainlaunch")

_OUT_OF_GRACE = "it was still running after stop_grace"
# If the search for a saved file takes longer than this, we assume that there is one.
_SEARCH_TIMEOUT = 3.0
_LAUNCHER_DRAIN = 0.5
_LOG_DRAIN = 2.0
# So long before a stop's grace runs out, the remaining ranks are asked where they stand.
_BEFORE_KILL = 2.0
# Ranks start together, so their registrations are collected for this long.
_REGISTRATIONS_BATCH = 0.1
_WRITES_INTERVAL = 1.0


class Launch:
    """This host's part in a LAUNCH phase, and in the phases that clean up after it."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        starter: Starter,
        stopping: Stopping,
        halting: Halting,
        reporter: Reporter,
    ) -> None:
        # Where the ranks stood before they were ended.
        self.states: tuple[RankState, ...] = ()
        self._job = job
        self._plan = plan
        self._starter = starter
        self._meters = starter.meters
        self._stopping = stopping
        self._halting = halting
        self._reporter = reporter
        self._trees: list[ProcessTree] = []
        self._shutdowns: dict[ProcessTree, TreeShutdown] = {}
        self._launcher: Process | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._all_started = asyncio.Event()
        self._all_ended = asyncio.Event()
        self._is_over = False
        self._inquired = asyncio.Event()
        self._is_final_inquiry = False
        self._evidence: tuple[RankState, ...] = ()
        self._left_before_halt: list[Rank] = []
        self._registered = asyncio.Event()
        self._registrations: tuple[Registration, ...] = ()
        self._kills = KillLog(job.host, reporter.redact)
        self._missing_probes = MissingProbes(self._trees, self._kills)
        self.shortages = Shortages(
            job.host, str(plan.cwd), self._trees, starter.meters, starter.oom_kills
        )
        self._failures = Failures(
            job, plan, halting, reporter, self._missing_probes, self.shortages
        )
        self._watch = Watch(job, plan, self._trees, starter.meters, reporter.redact)

    @property
    def _entries(self) -> list[Rank]:
        return [tree.entry for tree in self._trees]

    async def run(self, attempt: int) -> Done:
        plan, halted = self._plan, self._halting.begun
        if plan.watched or plan.stage == TRAINING:
            self._spawn(self._keep_watch())
        # The ranks of a host that is not on the control channel would seem to be missing.
        registers = plan.stage == TRAINING and set(plan.hosts) <= set(self._job.peers)
        if registers:
            self._spawn(self._keep_registering(attempt))
        if plan.stage == TRAINING and self._job.settings.probe:
            self._spawn(self._missing_probes.watch())
        self._spawn(self._follow_writes())
        if plan.deadline:
            self._spawn(self._enforce_deadline(plan.deadline))
        if plan.launcher and not halted.is_set():
            self._launcher = await self._starter.start_launcher(plan, attempt)
            self._spawn(self._watch_launcher(self._launcher))
        admitting = self._spawn(self._admit_ranks(attempt))
        if plan.local_ranks:
            await any_of(self._all_ended, halted)
        admitting.cancel()
        if not self._all_ended.is_set():
            await self._halt()
        elif plan.await_launcher and self._launcher and not self._failures.causes:
            await self._await_launcher(self._launcher)
        self._is_over = True
        if registers:
            self._register(attempt)
        if plan.watched and not self.states:
            self.states = await self._watch.states(is_final=True)
        if self._failures.causes and self._job.machine.gpus and not self._stopping.begun.is_set():
            self._failures.note_lost_gpus(await self._watch.lost_gpus())
        return replace(
            self._failures.summary(self._trees),
            states=self._final_states(),
            killed=tuple(self._kills.notes),
            wrote=await self._wrote_since_stop(),
        )

    async def linger(self, *, failed: bool) -> tuple[str, ...]:
        """Wait for background children. Return what was killed."""
        kills = KillLog(self._job.host, self._reporter.redact)
        ranks = [rank.process for rank in self._entries]
        linger = Linger(self._job, ranks, self._stopping, kills, failed=failed)
        self._starter.spare(await linger.run())
        return tuple(kills.notes)

    async def finish_logs(self) -> None:
        """Let the user's own torchrun pass on the rest of its ranks' log files."""
        if self._plan.rejoin and self._launcher and self._entries:
            stopping = self._stopping
            await asyncio.gather(*(rank.process.drain(_LOG_DRAIN) for rank in self._entries))
            self._launcher.signal(FINISH_SIGNAL)
            patience = max(_LOG_DRAIN, min(stopping.grace, stopping.time_left()))
            await any_of(self._launcher.exited, stopping.hurry, timeout=patience)

    def end_launcher(self) -> None:
        """The launcher goes first, so that it has no chance to complain of its ranks."""
        for task in self._tasks:
            task.cancel()
        self._watch.close()
        for tree in self._trees:
            tree.close()
        if self._launcher:
            self._launcher.signal(signal.SIGKILL)

    def inquire(self, inquiry: Inquiry) -> None:
        self._is_final_inquiry = inquiry.is_final
        self._inquired.set()

    def look_for_exceptions(self) -> None:
        self._spawn(self._failures.look_for_exceptions(self._trees))

    async def ask_for_places(self) -> None:
        if not (self._is_over or self._halting.begun.is_set()):
            await ask_for_places(self._watch.ranks)

    def statuses(self, clock: Callable[[float], float]) -> tuple[RankStatus, ...]:
        facts = self._meters, self.shortages.latest, self._plan.code_folder, clock
        return tuple(status_of(rank, *facts) for rank in self._watch.ranks)

    @property
    def progressed_at(self) -> float:
        return self._watch.timer.progressed_at

    def still_trains(self) -> bool:
        return self._watch.still_trains()

    def forward(self, number: signal.Signals) -> None:
        def pass_on(ranks: Sequence[Rank]) -> int:
            running = filter(None, (rank.process.handle for rank in ranks if rank.running))
            return sum(signals.forward(process, number) for process in running)

        # Nested ranks get the signal from us only if nothing on the way to them handles it.
        count = sum(pass_on([tree.entry]) or pass_on(tree.nested) for tree in self._trees)
        if count:
            log.info("Passed %s on to the %d process(es) that handle it.", number.name, count)
        else:
            log.info("Ignored %s, as no rank on this host handles it.", number.name)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def check(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self._reporter.trouble(cause_of_error(error, self._job.host))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        self._tasks.add(task)
        return task

    async def _admit_ranks(self, attempt: int) -> None:
        plan, hosts = self._plan, len(self._job.hosts)
        while len(self._trees) < plan.local_ranks:
            entry = await self._starter.next_rank(plan, attempt)
            self._trees.append(ProcessTree(entry, plan.world_size, hosts, self._registered.set))
            self._spawn(self._run_tree(self._trees[-1], attempt))
        self._all_started.set()

    async def _run_tree(self, tree: ProcessTree, attempt: int) -> None:
        rank = tree.entry
        try:
            await self._starter.start_rank(self._plan, tree, attempt)
            await any_of(rank.process.exited, rank.crashed)
            # If an excepthook may still exit with 0, wait for the exit before reporting.
            if not (rank.own_probe and rank.own_probe.failing):
                await any_of(rank.process.exited, timeout=self._job.settings.stop_grace)
            if rank.running and not rank.was_signalled:
                await tree.settle()
                self._failures.note(tree)
            await rank.process.exited.wait()
            tree.changed.set()
            if shutdown := self._shutdowns.get(tree):
                await shutdown.over.wait()
                await tree.settle()
            # Note the failure again, now with its exit code. A nested rank's failure counts only
            # here, as a script may start its ranks again.
            if rank.status or (self._halting.cause and any(r.has_failed for r in tree.nested)):
                await rank.drain()
                await tree.settle()
                self._failures.note(tree)
            await self._outlast_orphans(tree)
        except Exception as error:
            # Report this before the rank counts as ended, so that the phase cannot end without it.
            self._reporter.trouble(cause_of_error(error, self._job.host))
        finally:
            rank.ended.set()
            if self._plan.watched:
                ended = dict.fromkeys(r.number for r in tree.ranks if not r.running)
                self._reporter.post(Gone(self._reporter.phase, ended=tuple(ended)))
            if sum(other.ended.is_set() for other in self._entries) == self._plan.local_ranks:
                self._all_ended.set()

    async def _outlast_orphans(self, tree: ProcessTree) -> None:
        """After a failure, nested ranks may outlive their entry point. Wait for them too."""
        halting = self._halting
        failed = halting.cause if halting.begun.is_set() else tree.entry.status
        if failed and any(rank.running for rank in tree.nested):
            await all_of(*(rank.ended for rank in tree.nested))
            self._failures.note(tree)

    async def _keep_registering(self, attempt: int) -> None:
        while await self._registered.wait():
            await asyncio.sleep(_REGISTRATIONS_BATCH)
            self._registered.clear()
            self._register(attempt)

    def _register(self, attempt: int) -> None:
        ranks = tuple(registration for tree in self._trees for registration in tree.registrations)
        if ranks != self._registrations:
            self._registrations = ranks
            self._reporter.post(Registrations(attempt, ranks))

    async def _report_gone(self, rank: Rank) -> None:
        await rank.ended.wait()
        self._reporter.post(Gone(self._reporter.phase, ended=(rank.number,)))

    async def _follow_writes(self) -> None:
        """Sample all along, as there is no time to find out who is saving once a signal is due."""
        while not self._is_over:
            await asyncio.sleep(_WRITES_INTERVAL)
            for tree in self._trees:
                for probe in tree.probes:
                    if not probe.closed.is_set():
                        probe.writes.update()

    async def _keep_watch(self) -> None:
        """Report stalls and answer inquiries until the halt, even after our ranks have ended."""
        watch, timer, reporter = self._watch, self._watch.timer, self._reporter
        try:
            while True:
                await any_of(self._inquired, *watch.recoveries, timeout=watch.interval)
                if self._halting.begun.is_set():
                    return
                if self._inquired.is_set():
                    self._inquired.clear()
                    self._evidence = states = await watch.states(is_final=self._is_final_inquiry)
                    reporter.post(Evidence(reporter.phase, timer.level, states, timer.seconds))
                elif await watch.update():
                    reporter.post(Stalled(reporter.phase, timer.level, timer.seconds))
        except Exception as error:  # A bug here must end only the detection of hangs.
            log.warning("The job is no longer watched for hangs (%r).", error)
            reporter.post(Stalled(reporter.phase, Stall.MOVING))

    async def _enforce_deadline(self, seconds: float) -> None:
        """The time counts from the ranks' start, as their own timeouts give better messages."""
        if await any_of(self._all_started, timeout=seconds):
            await asyncio.sleep(seconds)
        if not self._is_over:
            state = "are still running" if self._all_started.is_set() else "never started"
            headline = f"It did not end within {seconds:g} s: its ranks {state}."
            self._reporter.trouble(Cause(headline, self._job.host))

    async def _watch_launcher(self, launcher: Process) -> None:
        await launcher.exited.wait()
        if not (self._is_over or self._all_ended.is_set() or self._halting.begun.is_set()):
            await launcher.drain(_LAUNCHER_DRAIN)
            self._report_launcher(launcher)

    async def _await_launcher(self, launcher: Process) -> None:
        self._kills.notes += await self.linger(failed=False)
        for rank in self._entries:
            self._starter.release(rank.process)
        await any_of(launcher.exited, self._halting.begun)
        if launcher.status:
            self._report_launcher(launcher)

    def _report_launcher(self, launcher: Process) -> None:
        # With --tee, the user's torchrun repeats what its ranks say.
        is_own = not (self._plan.rejoin and self._entries)
        cause = explain_launcher(
            self._plan.runner,
            self._job.host,
            launcher.status or 0,
            launcher.output() if is_own else "",
            ranks_were_running=bool(self._entries) and not self._all_ended.is_set(),
        )
        self._reporter.trouble(cause)

    async def _halt(self) -> None:
        plan, ranks, watch, kills = self._plan, self._entries, self._watch, self._kills
        cause, hurry = self._halting.cause, self._stopping.hurry
        if cause and plan.watched:
            self._left_before_halt = [
                rank for rank in watch.ranks if rank.script_ended_at < math.inf
            ]
            self.states = self._evidence if cause.hung else await watch.states(is_final=True)
        grace, redact = self._job.settings.stop_grace, self._reporter.redact
        terms = ShutdownContext(cause, self._stopping, plan.code_folder, kills, redact)
        blocked = BlockedRanks(plan, watch, self._halting, self._reporter, kills)
        for tree in self._trees:
            shutdown = self._shutdowns[tree] = TreeShutdown(tree, terms)
            self._spawn(shutdown.run())
            if cause and plan.watched:
                for rank in tree.ranks:
                    self._spawn(blocked.follow(rank, shutdown.release))
                # Until the halt, a nested rank that ended may have belonged to an earlier group.
                for nested in tree.nested:
                    self._spawn(self._report_gone(nested))
        ending = asyncio.ensure_future(all_of(*(rank.ended for rank in ranks)))
        hurried = asyncio.ensure_future(hurry.wait())
        if not cause and plan.stage == TRAINING:
            self._spawn(self._locate_late_ranks(max(grace / 2, grace - _BEFORE_KILL)))
        await asyncio.wait([ending, hurried], timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        why = "a second SIGINT came" if hurry.is_set() else _OUT_OF_GRACE
        for tree in self._trees:
            tree.kill(kills, why)
        await asyncio.wait([ending], timeout=KILL_TIMEOUT)

    async def _locate_late_ranks(self, delay: float) -> None:
        """A stop that takes the whole grace may be a deadlock, not a slow save."""
        if not await any_of(self._all_ended, timeout=delay):
            self.states = await self._watch.states(is_final=False)

    def _final_states(self) -> tuple[RankState, ...]:
        """Leave out the exceptions that ranks were handling and have then outlived."""
        ranks = self._watch.ranks
        fine = {r.number for r in ranks if not r.status or (r.was_signalled and not r.raised)}
        # A rank that had begun to exit counts as exited, as its peers notice that at once.
        gone = {rank.number for rank in self._left_before_halt if not rank.status}
        return tuple(
            RankState(state.rank, state.host, "exited", registration=state.registration)
            if state.rank in gone
            else replace(state, handling="" if state.rank in fine else state.handling)
            for state in self.states
        )

    async def _wrote_since_stop(self) -> bool:
        if not self._stopping.begun.is_set() or self._halting.cause:
            return False
        if not (paths := self._job.paths).is_sagemakers:
            return True
        since = self._stopping.file_time
        search = in_background(
            lambda: any_changed((paths.model, paths.read_checkpoint_folder()), since)
        )
        await asyncio.wait([search], timeout=_SEARCH_TIMEOUT)
        return not search.done() or search.result()
