"""Keeps this host's job record up to date."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, replace

from trainlaunch import __version__
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.record import FOLDER, FORMAT, Phase, PlanSummary, Record
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.runners.environment import CONTRACT
from trainlaunch.runners.plan import Plan


class Journal:
    def __init__(self, job: Job, redact: Redactor) -> None:
        self._path = job.paths.output_data / FOLDER / f"{job.host}.json"
        self._redact = redact
        self._origin = time.monotonic()
        self._record = Record(
            FORMAT, __version__, job.name, job.host, job.hosts, job.instance_type, time.time()
        )

    def planned(self, plan: Plan) -> None:
        redact = self._redact
        summary = PlanSummary(
            plan.runner,
            plan.why,
            plan.local_ranks,
            plan.world_size,
            redact.arguments(plan.script),
            redact.arguments(plan.engine),
            {
                name: redact.value(name, v.value)
                for name, v in plan.env.items()
                if v.why != CONTRACT
            },
        )
        self._record = replace(self._record, plan=summary)

    def begin(self, name: str, attempt: int = 0) -> None:
        """Begin a phase, which ends the one before."""
        now = self._extend()
        phases = (*self._record.phases, Phase(name, now, now, attempt))
        self._record = replace(self._record, phases=phases)
        self._write()

    def judged(self, verdict: Verdict, ranks: tuple[RankState, ...]) -> None:
        *earlier, last = self._record.phases
        phases = (*earlier, replace(last, verdict=verdict, ranks=ranks))
        self._record = replace(self._record, phases=phases)

    def close(self, verdict: Verdict) -> None:
        self._extend()
        self._record = replace(self._record, verdict=verdict)
        self._write()

    def _extend(self) -> float:
        now = round(time.monotonic() - self._origin, 3)
        phases = self._record.phases
        extended = (*phases[:-1], *(replace(last, end=now) for last in phases[-1:]))
        self._record = replace(self._record, phases=extended)
        return now

    def _write(self) -> None:
        draft = self._path.with_suffix(".part")
        # A job is not worth less without its record.
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps(asdict(self._record)))
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
