"""Tells the leader how this host's ranks are stepping. On the leader, tells the log and the record.

Nothing here halts or ends anything, so the coordinator does not hear of it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

import psutil

from trainlaunch.agent.journal import Journal
from trainlaunch.coordinator.messages import Halt
from trainlaunch.diagnose.training import Training, closing_line, progress_line
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.monitor.meters import Meters
from trainlaunch.pace.cadence import Cadence
from trainlaunch.pace.overseer import Overseer, report_interval
from trainlaunch.pace.peaks import Peaks
from trainlaunch.pace.reports import Pace
from trainlaunch.runners.plan import TRAINING, Plan

log = logging.getLogger("trainlaunch")

_RECORD_EVERY = 10.0
_MEMORY_EVERY = 1.0


class Progress:
    def __init__(
        self, job: Job, send: Callable[[Pace], None], journal: Journal, redact: Redactor
    ) -> None:
        self._job = job
        self._send = send
        self._journal = journal
        self._redact = redact
        self._interval = report_interval(len(job.peers))
        self._is_on = bool(job.settings.progress)
        is_leader = self._is_on and job.host == job.peers[0]
        self._overseer = Overseer() if is_leader else None
        self._meters: Meters | None = None
        self._cadence = Cadence()
        self._reporting: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._has_news = asyncio.Event()
        self._peaks = Peaks()
        self._is_over = False

    def start(self) -> None:
        if not self._is_on:
            return
        self._journal.sources = self.training, self._peaks.memory
        for work in (self._keep_record, self._keep_reviewing, self._keep_logging):
            self._tasks.append(_beside_the_job(work()))

    def begin_launch(self, plan: Plan, attempt: int) -> Meters | None:
        if not (self._is_on and plan.stage == TRAINING):
            return None
        self._cadence = Cadence(self._cadence)
        self._meters = Meters(attempt, plan.code_folder, self._cadence)
        self._reporting = _beside_the_job(self._keep_reporting(self._meters))
        if self._overseer:
            self._review()
            self._overseer.begin_attempt(attempt, self._journal.now())
        return self._meters

    def note_halt(self, halt: Halt) -> None:
        if self._overseer and self._meters:
            limit = self._job.settings.limits(self._cadence.longest_gap).end
            hung_for = limit if halt.cause and halt.cause.hung else None
            self._overseer.note_halt(self._journal.now(), hung_for=hung_for)

    def note_stall(self) -> None:
        if self._meters:
            self._meters.note_stall()

    async def end_launch(self) -> None:
        meters, self._meters = self._meters, None
        if meters and self._reporting:
            self._reporting.cancel()
            await meters.drain()
            self._report(meters)
            if self._overseer:
                self._overseer.note_end(self._journal.now())

    def hear(self, host: str, pace: Pace) -> None:
        if self._overseer and not self._is_over:
            self._overseer.hear(host, pace, self._journal.now())
            self._has_news.set()

    def close(self) -> None:
        """Log the summary."""
        self._review()
        self._is_over = True
        self._note_memory()
        if (training := self.training(self._journal.now())) and training.steps:
            log.info("%s", closing_line(training))

    def training(self, now: float) -> Training | None:
        if not self._overseer:
            return None
        training, redact = self._overseer.training(now), self._redact
        starved = training.starvation
        return replace(
            training,
            stragglers=tuple(replace(it, place=redact(it.place)) for it in training.stragglers),
            starvation=starved and replace(starved, place=redact(starved.place)),
        )

    async def _keep_reporting(self, meters: Meters) -> None:
        while await meters.stepped.wait():
            meters.stepped.clear()
            self._report(meters)
            await asyncio.sleep(self._interval)

    def _report(self, meters: Meters) -> None:
        if (pace := meters.pace()) and self._overseer:
            self.hear(self._job.host, pace)
        elif pace:
            self._send(pace)

    async def _keep_reviewing(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            self._review()
            await asyncio.sleep(self._interval / 2)

    def _review(self) -> None:
        if self._overseer and (lines := self._overseer.review()):
            for line in lines:
                log.warning("%s", line)
            self._journal.write()

    async def _keep_logging(self) -> None:
        earlier, due = Training(), time.monotonic()
        while self._overseer:
            due = max(due + self._job.settings.progress, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            self._review()
            training = self._overseer.training(self._journal.now())
            if training.steps and self._meters and not self._is_over:
                log.info("%s", progress_line(training, earlier))
                self._journal.write()
            earlier = training

    async def _keep_record(self) -> None:
        written = time.monotonic()
        while not self._is_over:
            self._note_memory()
            if time.monotonic() - written >= _RECORD_EVERY:
                written = time.monotonic()
                self._journal.write()
            await asyncio.sleep(_MEMORY_EVERY)

    def _note_memory(self) -> None:
        memory, now = psutil.virtual_memory(), self._journal.now()
        self._peaks.add(now, memory.total - memory.available, memory.total)


def _beside_the_job(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """A bug here costs the figures, and not the job."""

    def check(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            log.warning("The job's progress is no longer followed (%r).", error)

    task = asyncio.create_task(work)
    task.add_done_callback(check)
    return task
