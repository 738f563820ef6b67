"""This host's part in each step of the job."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trainlaunch.coordinator.course import (
    END_ATTEMPT,
    END_LAUNCHER,
    JOIN,
    LAUNCH,
    LINGER,
    MEET,
    PREPARE,
    SHARE,
    Course,
    Outline,
    Step,
)
from trainlaunch.coordinator.messages import Begin, Done, Gone, Halt
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.names import Addresses, resolve_hosts
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.hardware.load import Gauge
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.planning import hooks_of, program_of
from trainlaunch.process.scratch import restore_scratch
from trainlaunch.process.signals import Stopping
from trainlaunch.restart.compile_cache.cache import CompileCache
from trainlaunch.runners.plan import TRAINING, Hooks, Plan, Site
from trainlaunch.supervisor.banner import announce
from trainlaunch.supervisor.device_memory import DeviceMemory
from trainlaunch.supervisor.head_start import HeadStart
from trainlaunch.supervisor.intermediate import IntermediateSync
from trainlaunch.supervisor.launch import Launch
from trainlaunch.supervisor.prepare import Preparation
from trainlaunch.supervisor.progress import Progress
from trainlaunch.supervisor.record_writer import Journal
from trainlaunch.supervisor.reporter import Halting, Reporter
from trainlaunch.supervisor.starter import Starter

if TYPE_CHECKING:
    from trainlaunch.supervisor.sharing import Sharing


class Work:
    """Does one step at a time, and reports it as Done however it has gone."""

    def __init__(
        self,
        job: Job,
        channel: Channel,
        head_start: HeadStart,
        stopping: Stopping,
        journal: Journal,
        progress: Progress,
        redact: Redactor,
    ) -> None:
        self.addresses: Addresses = {}
        # The latest.
        self.launch: Launch | None = None
        self._job = job
        self._channel = channel
        self._keepers = keepers = head_start.keepers
        self._scratch = scratch = head_start.scratch
        self._stopping = stopping
        self._journal = journal
        self._progress = progress
        self._head_start = head_start
        self._preparation = Preparation(job, head_start, redact)
        self._starter = Starter(job, head_start)
        self._sync = IntermediateSync(job, keepers, scratch)
        self._cache = CompileCache(job, scratch)
        self._sharing: Sharing | None = None
        self._device_memory: DeviceMemory | None = None
        self._plans: dict[Outline | None, tuple[Plan, Hooks]] = {}
        self._step = Step()
        self._task: asyncio.Task[Done | None] | None = None
        # Of the present attempt.
        self._site: Site | None = None
        self._halting = Halting()

    async def open(self) -> None:
        await self._starter.open()
        job = self._job
        devices = usable_devices("", job.machine, job.environ)
        if job.settings.max_restarts and (devices.gpus or devices.neuron_cores):
            self._device_memory = DeviceMemory(Gauge(job.machine, job.environ), job.host)

    def begin(self, order: Begin, reporter: Reporter) -> None:
        def report(task: "asyncio.Task[Done | None]") -> None:
            done = None
            if not task.cancelled() and (error := task.exception()):
                reporter.trouble(cause_of_error(error, self._job.host))
            elif not task.cancelled():
                done = task.result()
            reporter.done(done or Done(reporter.step))

        self._step = order.step
        self._task = asyncio.create_task(self._do(order, reporter))
        self._task.add_done_callback(report)

    def halt(self, order: Halt) -> None:
        """Ranks are given their grace. All other work is just dropped."""
        if self._step.task == LAUNCH:
            self._halting.cause = order.cause
            self._halting.begun.set()
            if order.cause:
                self._starter.note_failure(order.cause)
        elif self._task:
            self._task.cancel()
            self._preparation.cancel()

    def note_gone(self, gone: Gone) -> None:
        self._halting.gone |= gone

    async def end_attempt(self) -> None:
        self._preparation.cancel()
        if self.launch:
            self.launch.end_launcher()
        await self._starter.end()
        if self._site:
            self._site.leftovers.close()

    async def store(self) -> None:
        """Send off what is to outlast the job, in the time that is left."""
        if self._device_memory:
            self._device_memory.close()
        restore_scratch(self._scratch)
        for finish in (self._cache.close, self._sync.drain):
            seconds = min(self._job.settings.linger, self._stopping.time_left())
            await finish(seconds, self._stopping.hurry)

    async def _do(self, order: Begin, reporter: Reporter) -> Done | None:
        step = order.step
        if step.task == JOIN:
            self._preparation.begin()
            self.addresses = await resolve_hosts(self._job)
        elif step.task == PREPARE:
            return Done(step.number, course=await self._prepare())
        elif step.task == MEET:
            await self._meet(step)
            if self._sharing and step.is_training and step.attempt == 1:
                await self._sharing.note_start()
        elif step.task == END_ATTEMPT:
            assert self._sharing
            await self.end_attempt()
            return Done(step.number, facts=self._sharing.invite())
        elif step.task == SHARE:
            assert self._sharing
            await self._sharing.share(step.attempt, order.facts)
        elif step.task == LAUNCH:
            plan, _ = self._plans[step.outline]
            self._starter.meters = self._progress.begin_launch(plan, step.attempt)
            self._progress.on_unequal = partial(self._note_unequal, reporter)
            self.launch = Launch(
                self._job, plan, self._starter, self._stopping, self._halting, reporter
            )
            try:
                done = await self.launch.run(step.attempt)
            finally:
                step_range = await self._progress.end_launch()
            return replace(done, step_range=step_range)
        elif step.task == LINGER:
            assert self.launch
            assert self._site
            self._site.judged.set()
            failed = order.verdict.cause is not None
            return Done(step.number, killed=await self.launch.linger(failed=failed))
        elif step.task == END_LAUNCHER:
            assert self.launch
            await self.launch.finish_logs()
            self.launch.end_launcher()
        else:
            return Done(step.number, facts=await self._do_hook(order))
        return None

    async def _prepare(self) -> Course:
        await self._sync.start()
        plans = await self._preparation.plans()
        if unusable := await self._cache.open():
            plans = tuple(plan.without_variables_in(unusable) for plan in plans)
        await self._head_start.start(plans)
        main = next(plan for plan in reversed(plans) if not program_of(plan))
        announce(self._job, main)
        self._journal.planned(main)
        for plan in plans:
            hooks = hooks_of(plan)
            if shares := self._shares(plan):
                from trainlaunch.supervisor.sharing import Sharing

                self._sharing = Sharing(self._job, self._channel)
            tasks = tuple(hooks.before), tuple(hooks.after)
            outline = Outline(plan.stage, plan.stage == TRAINING, plan.watched, *tasks, shares)
            self._plans[outline] = plan, hooks
        return tuple(filter(None, self._plans))

    def _note_unequal(self, reporter: Reporter, first_steps: set[int]) -> None:
        if cause := self._sharing and self._sharing.explain_unequal(first_steps):
            reporter.trouble(cause)

    def _shares(self, plan: Plan) -> bool:
        settings = self._job.settings
        restarts = plan.stage == TRAINING and plan.watched and settings.max_restarts > 0
        return restarts and settings.share_checkpoints and len(self._job.peers) > 1

    async def _meet(self, step: Step) -> None:
        await self.end_attempt()
        if self._device_memory and step.attempt > 1:
            await self._device_memory.wait_until_free()
        restore_scratch(self._scratch)
        self._starter.begin()
        self._halting = Halting()
        self._site = Site(
            job=self._job,
            plan=self._plans[step.outline][0],
            scratch=self._scratch,
            keepers=self._keepers,
            leftovers=ExitStack(),
            halted=self._halting.begun,
            judged=asyncio.Event(),
            stopped=self._stopping.begun,
        )

    async def _do_hook(self, order: Begin) -> dict[str, str]:
        site, step = self._site, order.step
        assert site
        for host, facts in order.facts.items():
            site.facts[host] = site.facts.get(host, {}) | facts
        if step.follows_launch:
            await self.end_attempt()
        _, hooks = self._plans[step.outline]
        return await {**hooks.before, **hooks.after}[step.task](site) or {}
