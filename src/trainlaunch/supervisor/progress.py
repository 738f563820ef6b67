"""Reports this host's steps to the leader. The leader writes them to the log and the record.

The reports bypass the coordinator. A bug in the metrics must cost only the figures and never the
job, so all that calls them does so inside `_guard`.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from trainlaunch.coordinator.messages import Halt
from trainlaunch.diagnose.cause import Cause, StepRange
from trainlaunch.diagnose.stall import Cadence
from trainlaunch.hardware.load import Load
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.metrics.aggregator import Aggregator, report_interval
from trainlaunch.metrics.findings import NAN
from trainlaunch.metrics.reports import HostFinding, Metrics
from trainlaunch.metrics.wording import (
    LogLine,
    closing_line,
    gpu_sentence,
    progress_line,
    uncounted_line,
)
from trainlaunch.ranks.meters import Meters
from trainlaunch.record.format import Record, Training
from trainlaunch.runners.plan import TRAINING, Plan
from trainlaunch.supervisor.notifier import Notifier
from trainlaunch.supervisor.record_writer import RecordWriter
from trainlaunch.supervisor.resources import Resources
from trainlaunch.supervisor.shortages import Shortages

log = logging.getLogger("trainlaunch")

# We say that a script makes no steps only when it imported torch at least this many seconds ago.
_SET_UP = 5.0
_AFTER_NAN = (
    "on_nan=fail has ended the attempt. A checkpoint that was saved since has such weights too. "
    "Lower the learning rate, clip the gradients, or check the last batches."
)


class Progress:
    def __init__(
        self,
        job: Job,
        send: Callable[[Metrics | HostFinding], None],
        record_writer: RecordWriter,
        redact: Redactor,
        notifier: Notifier,
    ) -> None:
        self._job = job
        self._send = send
        self._record_writer = record_writer
        self._redact = redact
        self._notifier = notifier
        self._is_on = bool(job.settings.progress)
        is_leader = self._is_on and job.host == job.peers[0]
        self._aggregator = Aggregator() if is_leader else None
        self._resources = Resources(job, record_writer.now)
        # The meters are those of the latest launch. The task exists only while that launch runs.
        self._meters: Meters | None = None
        self._reporting: asyncio.Task[None] | None = None
        # These are the latest launch's readings, and the tasks that take them.
        self._shortages: Shortages | None = None
        self._reading: list[asyncio.Task[None]] = []
        self._resources.on_gpus = self._note_gpus
        self._cadence = Cadence()
        self._tasks: list[asyncio.Task[None]] = []
        self._said: set[str] = set()
        self._is_over = self._has_failed = False
        # The leader calls this once in a launch, if the ranks began from different steps.
        self.on_unequal: Callable[[set[int]], None] | None = None

    def start(self) -> None:
        if not self._is_on:
            return
        self._record_writer.with_figures = self._with_figures
        for work in (self._resources.follow, self._keep_logging):
            self._tasks.append(self._spawn(work()))

    def begin_launch(self, plan: Plan, attempt: int) -> Meters | None:
        if not (self._is_on and plan.stage == TRAINING):
            return None
        with self._guard():
            if self._aggregator:
                self._aggregator.begin_attempt(attempt, self._record_writer.now())
        if not self._job.settings.probe:
            return None
        self._cadence = Cadence(self._cadence)
        self._meters = meters = Meters(attempt, plan.code_folder, self._cadence, self._guard)
        self._reporting = self._spawn(self._keep_reporting(meters))
        return meters

    def follow(self, shortages: Shortages, attempt: int, fail: Callable[[Cause], None]) -> None:
        """Take readings until the launch ends, and report what they show."""
        if not self._is_on:
            return
        self._shortages = shortages
        look = partial(self._look_for_findings, shortages, attempt, fail)
        for work in (shortages.follow_memory(look), shortages.follow_disks()):
            self._reading.append(self._spawn(work))
        if self._meters:
            self._meters.on_nan = look

    def note_halt(self, halt: Halt) -> None:
        if self._aggregator and self._reporting:
            limit = self._job.settings.limits(self._cadence.longest_gap).end
            hung_for = limit if halt.cause and halt.cause.hung else None
            with self._guard():
                self._aggregator.note_halt(self._record_writer.now(), hung_for=hung_for)

    def note_stall(self) -> None:
        if self._meters:
            self._meters.note_stall()
        if self._aggregator:
            self._aggregator.note_stall()

    async def end_launch(self) -> StepRange | None:
        """Give the steps of this host's ranks, if they were counted."""
        while self._reading:
            self._reading.pop().cancel()
        self._resources.own_memory = 0
        reporting, self._reporting = self._reporting, None
        if not (reporting and self._meters):
            return None
        reporting.cancel()
        await self._meters.drain()
        with self._guard():
            self._report(self._meters)
            if self._aggregator and not self._is_over:
                self._say(self._aggregator.note_end(self._record_writer.now()))
        return None if self._has_failed else self._meters.step_range

    def hear(self, host: str, report: Metrics | HostFinding) -> None:
        if not (aggregator := self._aggregator) or self._is_over:
            return
        with self._guard():
            if isinstance(report, HostFinding):
                self._say(aggregator.hear_finding(host, report))
                return
            self._say(aggregator.hear(host, report, self._record_writer.now()))
            if self.on_unequal and len(aggregator.first_steps) > 1:
                tell, self.on_unequal = self.on_unequal, None
                tell(aggregator.first_steps)

    def close(self) -> None:
        self._is_over = True
        with self._guard():
            self._resources.close()

    def log_summary(self, *, has_succeeded: bool) -> None:
        with self._guard():
            if not self._aggregator:
                return
            if (training := self._aggregator.training(self._record_writer.now())).steps:
                log.info("%s", closing_line(training))
            elif has_succeeded:
                self._say_if_uncounted(_SET_UP)

    def _note_gpus(self, loads: Sequence[Load]) -> None:
        ranks = self._meters.note_gpus(loads) if self._meters else {}
        if self._shortages:
            self._shortages.note_gpus(loads, ranks)

    def _look_for_findings(
        self, shortages: Shortages, attempt: int, fail: Callable[[Cause], None]
    ) -> None:
        self._resources.own_memory = (
            shortages.latest.used if shortages.latest and self._reading else 0
        )
        for found in shortages.new_findings(attempt):
            # The leader notes a finding with the steps that it knows of, so those go first.
            if self._meters:
                self._report(self._meters)
            self._tell_leader(found)
            if found.kind == NAN and self._job.settings.on_nan == "fail":
                fail(Cause(found.message, self._job.host, advice=_AFTER_NAN, retry=True))

    def _say(self, lines: list[LogLine]) -> None:
        for text, is_warning, found in lines:
            log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
            if found:
                facts = {name: it for name, it in vars(found).items() if name != "message"}
                self._notifier.tell("finding", self._redact(text), **facts)
        if lines:
            self._record_writer.write()

    def _with_figures(self, record: Record, now: float) -> Record:
        with self._guard():
            record = replace(record, memory=self._resources.memory(), gpus=self._resources.gpus())
            if self._aggregator:
                record = self._with_training(record, self._aggregator, now)
        return record

    def _with_training(self, record: Record, aggregator: Aggregator, now: float) -> Record:
        training, redact = aggregator.training(now), self._redact
        starved = training.starvation
        training = replace(
            training,
            stragglers=tuple(replace(it, place=redact(it.place)) for it in training.stragglers),
            starvation=starved and replace(starved, place=redact(starved.place)),
        )
        findings = (replace(it, message=redact(it.message)) for it in aggregator.findings)
        return replace(record, training=training, findings=tuple(findings))

    async def _keep_reporting(self, meters: Meters) -> None:
        while await meters.stepped.wait():
            meters.stepped.clear()
            self._report(meters)
            await asyncio.sleep(report_interval(len(self._job.peers)))

    def _report(self, meters: Meters) -> None:
        if metrics := meters.report():
            self._tell_leader(metrics)

    def _tell_leader(self, report: Metrics | HostFinding) -> None:
        if self._aggregator:
            self.hear(self._job.host, report)
        elif not self._has_failed:
            self._send(report)

    async def _keep_logging(self) -> None:
        every, earlier, due = self._job.settings.progress, Training(), time.monotonic()
        while self._aggregator and not self._is_over:
            due = max(due + every, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            if not (self._reporting and self._aggregator) or self._is_over:
                continue
            training = self._aggregator.training(self._record_writer.now())
            if training.steps:
                line = progress_line(training, earlier)
                if gpus := self._aggregator.gpus:
                    fullest = max(gpus, key=lambda gpu: gpu.used)
                    loads = [gpu.busy for gpu in gpus]
                    line += f" {gpu_sentence(loads, fullest.used, fullest.total)}"
                log.info("%s", line)
                self._record_writer.write()
            self._say_if_uncounted(max(every, _SET_UP))
            earlier = training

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

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def check(task: "asyncio.Task[None]") -> None:
            if not task.cancelled():
                with self._guard():
                    task.result()

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Catch any error, warn once, and give no more figures, as they could be wrong."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                log.warning("The job's progress is no longer followed (%r).", error)
            self._has_failed, self._aggregator = True, None
