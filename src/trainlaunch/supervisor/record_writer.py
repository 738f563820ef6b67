"""Keeps this host's job record up to date, from a thread, so that its disk holds nothing up."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainlaunch import __version__
from trainlaunch.background import in_background
from trainlaunch.coordinator.messages import Begin
from trainlaunch.coordinator.phases import JOIN, LINGER, PREPARE, RESET
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.record.format import FOLDER, FORMAT, Phase, PlanSummary, Record
from trainlaunch.runners.environment import CONTRACT
from trainlaunch.runners.plan import Plan
from trainlaunch.serial import dump


class Journal:
    """The record's view of the steps."""

    def __init__(self, job: Job, redact: Redactor) -> None:
        # The task that is writing, if one is.
        self.writing: set[asyncio.Task[None]] = set()
        self._paths = job.paths
        self._path = job.paths.kept / FOLDER / f"{job.host}.json"
        self._redact = redact
        self._warnings = job.warnings
        self._origin = time.monotonic() - job.age
        # Gives a record its figures, as of a moment.
        self.with_figures: Callable[[Record, float], Record] = lambda record, _: record
        started = time.time() - job.age
        self._record = Record(
            FORMAT, __version__, job.name, job.host, job.hosts, job.instance_type, started
        )

    def planned(self, plan: Plan) -> None:
        redact = self._redact
        summary = PlanSummary(
            plan.runner,
            plan.why,
            plan.local_ranks,
            plan.world_size,
            redact.arguments(plan.script),
            redact.arguments(plan.launcher),
            {
                name: redact.value(name, v.value)
                for name, v in plan.env.items()
                if v.why != CONTRACT
            },
            tuple(map(redact, (*self._warnings, *plan.warnings))),
        )
        self._record = replace(self._record, plan=summary)

    def note(self, order: Begin, ranks: tuple[RankState, ...]) -> None:
        """`ranks` are where this host's ranks stood at the end of the latest launch."""
        phase, verdict = order.phase, order.verdict
        if phase.name in (JOIN, PREPARE):
            self._begin(phase.name)
        elif phase.name == RESET and phase.outline:
            self._begin(phase.outline.stage, phase.attempt)
        elif phase.name == LINGER:
            *earlier, last = self._record.phases
            judged = replace(last, verdict=verdict, ranks=ranks if verdict.cause else ())
            self._record = replace(self._record, phases=(*earlier, judged))
            if verdict.exit_code == 0:
                self._begin(phase.name)

    def close(self, verdict: Verdict) -> None:
        self._record = replace(self._record, verdict=verdict)
        self.write()

    def now(self) -> float:
        return round(time.monotonic() - self._origin, 3)

    def write(self) -> None:
        now = self._extend()
        self._record = self.with_figures(self._record, now)
        if not self.writing:
            self.writing.add(asyncio.create_task(self._catch_up()))

    def _begin(self, name: str, attempt: int = 0) -> None:
        """Begin a phase, which ends the one before."""
        now = self._extend()
        earlier = self._record.phases
        phases = (*earlier, Phase(name, now if earlier else 0.0, now, attempt))
        self._record = replace(self._record, phases=phases)
        self.write()

    def _extend(self) -> float:
        now = self.now()
        phases = self._record.phases
        extended = (*phases[:-1], *(replace(last, end=now) for last in phases[-1:]))
        self._record = replace(self._record, phases=extended)
        return now

    async def _catch_up(self) -> None:
        """Of the records that come while the disk is slow, only the latest is written."""
        saved = None
        try:
            while saved is not self._record:
                saved = self._record
                await in_background(partial(self._save, saved))
        finally:
            self.writing.clear()

    def _save(self, record: Record) -> None:
        draft = self._path.with_suffix(".part")
        # A job is not worth less without its record.
        with suppress(OSError):
            self._paths.make_folder(self._path.parent)
            try:
                draft.write_text(json.dumps(dump(record)))
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
