"""This host's part in each phase of the job."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trainlaunch.coordinator.messages import Begin, Done, Gone, Halt
from trainlaunch.coordinator.phases import (
    END_ATTEMPT,
    END_LAUNCHER,
    JOIN,
    LAUNCH,
    LINGER,
    PREPARE,
    RESET,
    SHARE,
    Outline,
    Phase,
)
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.endpoint import Addresses, resolve_hosts
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.hardware.load import LoadReader
from trainlaunch.job.job import Job
from trainlaunch.planning import hooks_of, program_of
from trainlaunch.process.scratch import restore_scratch
from trainlaunch.process.signals import Stopping
from trainlaunch.restart.compile_cache.cache import CompileCache
from trainlaunch.restart.device_memory import DeviceMemory
from trainlaunch.runners.plan import TRAINING, Hooks, Plan, Site
from trainlaunch.supervisor.head_start import HeadStart
from trainlaunch.supervisor.intermediate import IntermediateSync
from trainlaunch.supervisor.launch import Launch
from trainlaunch.supervisor.log_lines import log_banner
from trainlaunch.supervisor.progress import Progress
from trainlaunch.supervisor.record_writer import RecordWriter
from trainlaunch.supervisor.reporter import Halting, Reporter
from trainlaunch.supervisor.starter import Starter

if TYPE_CHECKING:
    from trainlaunch.restart.checkpoints.sharing import Sharing


Prepare = Callable[[], Coroutine[Any, Any, tuple[Plan, ...]]]


class Work:
    """Does one phase at a time, and reports it as Done however it has gone."""

    def __init__(
        self,
        job: Job,
        prepare: Prepare,
        head_start: HeadStart,
        channel: Channel,
        stopping: Stopping,
        record: RecordWriter,
        progress: Progress,
    ) -> None:
        self.addresses: Addresses = {}
        # This is the latest launch. It stays after its end, for the phases that clean up.
        self.launch: Launch | None = None
        self._job = job
        self._channel = channel
        self._keepers = keepers = head_start.keepers
        self._scratch = scratch = head_start.scratch
        self._stopping = stopping
        self._record_writer = record
        self._progress = progress
        self._head_start = head_start
        self._prepare = prepare
        self._preparing: asyncio.Task[tuple[Plan, ...]] | None = None
        self._starter = Starter(job, head_start)
        self._sync = IntermediateSync(job, keepers, scratch)
        self._cache = CompileCache(job, scratch)
        self._sharing: Sharing | None = None
        self._device_memory: DeviceMemory | None = None
        self._plans: dict[Outline | None, tuple[Plan, Hooks]] = {}
        self._phase = Phase()
        self._task: asyncio.Task[Done | None] | None = None
        # Each attempt makes these two anew.
        self._site: Site | None = None
        self._halting = Halting()

    async def open(self) -> None:
        await self._starter.open()
        job = self._job
        devices = usable_devices("", job.machine, job.environ)
        if job.settings.max_restarts and (devices.gpus or devices.neuron_cores):
            self._device_memory = DeviceMemory(LoadReader(job.machine, job.environ), job.host)

    def begin(self, order: Begin, reporter: Reporter) -> None:
        def report(task: "asyncio.Task[Done | None]") -> None:
            done = None
            if not task.cancelled() and (error := task.exception()):
                reporter.trouble(cause_of_error(error, self._job.host))
            elif not task.cancelled():
                done = task.result()
            reporter.done(done or Done(reporter.phase))

        self._phase = order.phase
        self._task = asyncio.create_task(self._do(order, reporter))
        self._task.add_done_callback(report)

    def halt(self, order: Halt) -> None:
        """A launch gives its ranks their grace. The work of any other phase is just dropped."""
        if self._phase.name == LAUNCH:
            self._halting.cause = order.cause
            self._halting.begun.set()
            if order.cause:
                self._starter.note_failure(order.cause)
        elif self._task:
            self._task.cancel()
            self._cancel_preparing()

    def note_gone(self, gone: Gone) -> None:
        self._halting.gone |= gone

    async def end_attempt(self) -> None:
        """Kill whatever is left of the attempt."""
        self._cancel_preparing()
        if self.launch:
            self.launch.end_launcher()
        await self._starter.end()
        if self._site:
            self._site.leftovers.close()

    async def store(self) -> None:
        """Upload the compile cache and the intermediate outputs, in the time that is left."""
        if self._device_memory:
            self._device_memory.close()
        restore_scratch(self._scratch)
        for finish in (self._cache.close, self._sync.drain):
            seconds = min(self._job.settings.linger, self._stopping.time_left())
            await finish(seconds, self._stopping.hurry)

    async def _do(self, order: Begin, reporter: Reporter) -> Done | None:
        phase = order.phase
        if phase.name == JOIN:
            self._preparing = asyncio.create_task(self._prepare())
            self.addresses = await resolve_hosts(self._job)
        elif phase.name == PREPARE:
            return Done(phase.number, launches=await self._outline_launches())
        elif phase.name == RESET:
            await self._reset(phase)
        elif phase.name == LAUNCH:
            return await self._launch(phase, reporter)
        elif phase.name == LINGER:
            assert self.launch
            assert self._site
            self._site.judged.set()
            failed = order.verdict.cause is not None
            return Done(phase.number, killed=await self.launch.linger(failed=failed))
        elif phase.name == END_LAUNCHER:
            assert self.launch
            await self.launch.finish_logs()
            self.launch.end_launcher()
        elif phase.name == END_ATTEMPT:
            assert self._sharing
            await self.end_attempt()
            return Done(phase.number, facts=self._sharing.invite())
        elif phase.name == SHARE:
            assert self._sharing
            await self._sharing.share(phase.attempt, order.facts)
        else:
            return Done(phase.number, facts=await self._do_hook(order))
        return None

    async def _outline_launches(self) -> tuple[Outline, ...]:
        assert self._preparing
        await self._sync.start()
        plans = await self._preparing
        if unusable := await self._cache.open():
            plans = tuple(plan.without_variables_in(unusable) for plan in plans)
        await self._head_start.start(plans)
        main = next(plan for plan in reversed(plans) if not program_of(plan))
        log_banner(self._job, main)
        self._record_writer.planned(main)
        for plan in plans:
            hooks = hooks_of(plan)
            if shares := self._shares_checkpoints(plan):
                from trainlaunch.restart.checkpoints.sharing import Sharing  # Few jobs need it.

                self._sharing = Sharing(self._job, self._channel)
            names = tuple(hooks.before), tuple(hooks.after)
            outline = Outline(plan.stage, plan.stage == TRAINING, plan.watched, *names, shares)
            self._plans[outline] = plan, hooks
        return tuple(filter(None, self._plans))

    def _cancel_preparing(self) -> None:
        if self._preparing:
            self._preparing.cancel()

    def _check_first_steps(self, reporter: Reporter, first_steps: set[int]) -> None:
        if cause := self._sharing and self._sharing.explain_unequal(first_steps):
            reporter.trouble(cause)

    def _shares_checkpoints(self, plan: Plan) -> bool:
        settings = self._job.settings
        restarts = plan.stage == TRAINING and plan.watched and settings.max_restarts > 0
        return restarts and settings.share_checkpoints and len(self._job.peers) > 1

    async def _reset(self, phase: Phase) -> None:
        await self.end_attempt()
        if self._device_memory and phase.attempt > 1:
            await self._device_memory.wait_until_free()
        restore_scratch(self._scratch)
        self._starter.begin()
        self._halting = Halting()
        self._site = Site(
            job=self._job,
            plan=self._plans[phase.outline][0],
            scratch=self._scratch,
            keepers=self._keepers,
            leftovers=ExitStack(),
            halted=self._halting.begun,
            judged=asyncio.Event(),
            stopped=self._stopping.begun,
        )
        if self._sharing and phase.is_training and phase.attempt == 1:
            await self._sharing.note_start()

    async def _launch(self, phase: Phase, reporter: Reporter) -> Done:
        plan, _ = self._plans[phase.outline]
        self._starter.meters = self._progress.begin_launch(plan, phase.attempt)
        self._progress.on_unequal = partial(self._check_first_steps, reporter)
        self.launch = Launch(
            self._job, plan, self._starter, self._stopping, self._halting, reporter
        )
        if plan.stage == TRAINING:
            self._progress.follow(self.launch.shortages, phase.attempt, reporter.trouble)
        try:
            done = await self.launch.run(phase.attempt)
        finally:
            step_range = await self._progress.end_launch()
        return replace(done, step_range=step_range)

    async def _do_hook(self, order: Begin) -> dict[str, str]:
        site, phase = self._site, order.phase
        assert site
        for host, facts in order.facts.items():
            site.facts[host] = site.facts.get(host, {}) | facts
        if phase.follows_launch:
            await self.end_attempt()
        _, hooks = self._plans[phase.outline]
        return await {**hooks.before, **hooks.after}[phase.name](site) or {}
