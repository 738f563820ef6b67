"""Tells the leader how this host's ranks are stepping. On the leader, tells the log and the record.

Nothing here decides to halt or end anything, so the coordinator does not hear of it.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

import psutil

from trainlaunch.background import in_background
from trainlaunch.coordinator.messages import Halt
from trainlaunch.diagnose.cause import StepRange
from trainlaunch.diagnose.stall import Cadence
from trainlaunch.diagnose.training import (
    Gpu,
    Memory,
    Training,
    closing_line,
    gpu_sentence,
    progress_line,
    uncounted_line,
)
from trainlaunch.hardware.load import Gauge, Load
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.metrics.aggregator import Aggregator, LogLine, report_interval
from trainlaunch.metrics.reports import Metrics
from trainlaunch.metrics.series import Series
from trainlaunch.ranks.meters import Meters
from trainlaunch.record.format import Record
from trainlaunch.runners.plan import TRAINING, Plan
from trainlaunch.supervisor.record_writer import Journal

# JOINED: Reads this host's memory and its GPUs about once a second, for the record and the metrics.
_INTERVAL = 1.0


class Resources:
    def __init__(self, job: Job, now: Callable[[], float]) -> None:
        self.on_gpus: Callable[[Sequence[Load]], None] = lambda _: None
        self._now = now
        # Neuron's tool takes seconds for each reading, so NeuronCores are not followed.
        self._gauge = Gauge(job.machine, job.environ) if job.machine.gpus else None
        self._memory, self._total = Series(), 0
        # By index: its load, its memory in use, and all of its memory.
        self._gpus: dict[int, tuple[Series, Series, int]] = {}
        self._is_closed = False

    def memory(self) -> Memory:
        return Memory(self._total, self._memory.times, self._memory.peaks)

    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(
            Gpu(index, total, load.times, load.means, used.peaks)
            for index, (load, used, total) in self._gpus.items()
        )

    async def follow(self) -> None:
        while not self._is_closed:
            self._note_memory()
            if self._gauge and (loads := await in_background(self._gauge.read)):
                self._note_gpus(loads)
            # With an even interval, the readings could always fall on the same part of a step.
            await asyncio.sleep(_INTERVAL * random.uniform(0.75, 1.25))

    def close(self) -> None:
        self._is_closed = True
        self._note_memory()
        if self._gauge:
            self._gauge.close()

    def _note_memory(self) -> None:
        memory = psutil.virtual_memory()
        self._total = memory.total
        self._memory.add(self._now(), memory.total - memory.available)

    def _note_gpus(self, loads: Sequence[Load]) -> None:
        now = self._now()
        for load in loads:
            busy, used, _ = self._gpus.setdefault(load.index, (Series(), Series(), load.total or 0))
            busy.add(now, load.utilization or 0)
            used.add(now, load.used or 0)
        self.on_gpus(loads)


log = logging.getLogger("trainlaunch")

_RECORD_EVERY = 10.0
# A script has had torch for this many seconds, at least, before we say that it makes no steps.
_SET_UP = 5.0


class Progress:
    def __init__(
        self, job: Job, send: Callable[[Metrics], None], journal: Journal, redact: Redactor
    ) -> None:
        self._job = job
        self._send = send
        self._journal = journal
        self._redact = redact
        self._is_on = bool(job.settings.progress)
        is_leader = self._is_on and job.host == job.peers[0]
        self._aggregator = Aggregator() if is_leader else None
        self._resources = Resources(job, journal.now)
        # Of the latest launch, and while that runs the task that reports on it.
        self._meters: Meters | None = None
        self._reporting: asyncio.Task[None] | None = None
        self._cadence = Cadence()
        self._tasks: list[asyncio.Task[None]] = []
        self._said: set[str] = set()
        self._is_over = False
        # On the leader it is called once in a launch whose ranks began from different steps.
        self.on_unequal: Callable[[set[int]], None] | None = None

    def start(self) -> None:
        if not self._is_on:
            return
        self._journal.with_figures = self._with_figures
        for work in (self._resources.follow, self._keep_record, self._keep_logging):
            self._tasks.append(_beside_the_job(work()))

    def begin_launch(self, plan: Plan, attempt: int) -> Meters | None:
        if not (self._is_on and self._job.settings.probe and plan.stage == TRAINING):
            return None
        self._cadence = Cadence(self._cadence)
        self._meters = meters = Meters(attempt, plan.code_folder, self._cadence)
        self._resources.on_gpus = meters.note_gpus
        self._reporting = _beside_the_job(self._keep_reporting(meters))
        if self._aggregator:
            self._aggregator.begin_attempt(attempt, self._journal.now())
        return meters

    def note_halt(self, halt: Halt) -> None:
        if self._aggregator and self._reporting:
            limit = self._job.settings.limits(self._cadence.longest_gap).end
            hung_for = limit if halt.cause and halt.cause.hung else None
            self._aggregator.note_halt(self._journal.now(), hung_for=hung_for)

    def note_stall(self) -> None:
        if self._meters:
            self._meters.note_stall()

    async def end_launch(self) -> StepRange | None:
        """Give the steps of this host's ranks, if they were counted."""
        reporting, self._reporting = self._reporting, None
        if not (reporting and self._meters):
            return None
        reporting.cancel()
        await self._meters.drain()
        self._report(self._meters)
        if self._aggregator and not self._is_over:
            self._say(self._aggregator.note_end(self._journal.now()))
        return self._meters.step_range

    def hear(self, host: str, metrics: Metrics) -> None:
        if not self._aggregator or self._is_over:
            return
        try:
            lines = self._aggregator.hear(host, metrics, self._journal.now())
        except Exception as error:
            self._is_over = True
            _give_up(error)
            return
        self._say(lines)
        if self.on_unequal and len(self._aggregator.first_steps) > 1:
            tell, self.on_unequal = self.on_unequal, None
            tell(self._aggregator.first_steps)

    def close(self, *, has_succeeded: bool) -> None:
        """Log the summary."""
        self._is_over = True
        self._resources.close()
        if self._aggregator and (training := self._aggregator.training(self._journal.now())).steps:
            log.info("%s", closing_line(training))
        elif self._aggregator and has_succeeded:
            self._say_if_uncounted(_SET_UP)

    def _say(self, lines: list[LogLine]) -> None:
        for text, is_warning in lines:
            log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
        if lines:
            self._journal.write()

    def _with_figures(self, record: Record, now: float) -> Record:
        record = replace(record, memory=self._resources.memory(), gpus=self._resources.gpus())
        if not self._aggregator:
            return record
        training, redact = self._aggregator.training(now), self._redact
        starved = training.starvation
        training = replace(
            training,
            stragglers=tuple(replace(it, place=redact(it.place)) for it in training.stragglers),
            starvation=starved and replace(starved, place=redact(starved.place)),
        )
        findings = (replace(it, message=redact(it.message)) for it in self._aggregator.findings)
        return replace(record, training=training, findings=tuple(findings))

    async def _keep_reporting(self, meters: Meters) -> None:
        while await meters.stepped.wait():
            meters.stepped.clear()
            self._report(meters)
            await asyncio.sleep(report_interval(len(self._job.peers)))

    def _report(self, meters: Meters) -> None:
        if (metrics := meters.report()) and self._aggregator:
            self.hear(self._job.host, metrics)
        elif metrics:
            self._send(metrics)

    async def _keep_logging(self) -> None:
        every, earlier, due = self._job.settings.progress, Training(), time.monotonic()
        while self._aggregator and not self._is_over:
            due = max(due + every, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            if not self._reporting or self._is_over:
                continue
            training = self._aggregator.training(self._journal.now())
            if training.steps:
                log.info("%s", " ".join((progress_line(training, earlier), *self._gpu_sentence())))
                self._journal.write()
            self._say_if_uncounted(max(every, _SET_UP))
            earlier = training

    def _gpu_sentence(self) -> list[str]:
        if not (gpus := self._aggregator.gpus if self._aggregator else []):
            return []
        fullest = max(gpus, key=lambda gpu: gpu.used)
        return [gpu_sentence([gpu.busy for gpu in gpus], fullest.used, fullest.total)]

    def _say_if_uncounted(self, after: float) -> None:
        meters = self._meters
        if not meters or meters.has_loader:
            return
        has_had_time = time.monotonic() - meters.has_torch_since >= after
        line = uncounted_line(is_compiled=meters.is_compiled)
        is_uncounted = meters.is_compiled or (has_had_time and not self._cadence.latest)
        if is_uncounted and line not in self._said:
            self._said.add(line)
            log.info("%s", line)

    async def _keep_record(self) -> None:
        while True:
            await asyncio.sleep(_RECORD_EVERY)
            if self._is_over:
                return
            self._journal.write()


def _beside_the_job(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    def check(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            _give_up(error)

    task = asyncio.create_task(work)
    task.add_done_callback(check)
    return task


def _give_up(error: BaseException) -> None:
    """A bug here costs the figures, and not the job."""
    log.warning("The job's progress is no longer followed (%r).", error)
