"""Gets the code onto this host, installs what it needs, and plans its launches."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.agent.installing import Installing
from trainlaunch.background import in_background
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.planning import make_plans, survey
from trainlaunch.process.keepers import Keepers
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.runners.prerequisites import unmet_prerequisites
from trainlaunch.source.entry import Entry, find_entry
from trainlaunch.source.fetch import fetch_code
from trainlaunch.warm.template import Template

_ANY_SCRIPT = Entry((sys.executable, "train.py"), ("train.py",))


@dataclass(frozen=True)
class Preparation:
    """All that it takes to come to a host's plans."""

    job: Job
    keepers: Keepers
    template: Template
    scratch: Path
    redact: Redactor

    async def warm_up(self) -> None:
        """Import torch while we wait for the hosts and the code, on the guess that it is Python."""
        if self.job.settings.warm_start:
            request = Request(self.job, _ANY_SCRIPT, self.job.paths.code, self.scratch)
            with suppress(JobError):  # It is raised again when the real plan is made.
                await self.template.start(make_plans(request)[-1])

    async def plans(self) -> tuple[Plan, ...]:
        job = self.job
        for folder in (job.paths.model, job.paths.output_data):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        code = await in_background(
            lambda: fetch_code(
                job.source,
                job.paths.code,
                self.scratch / "code",
                region=job.region,
                endpoint_url=job.environ.get("S3_ENDPOINT_URL"),
            )
        )
        entry = find_entry(code, job.program, job.settings.module)
        request = Request(job, entry, code, self.scratch, survey(job))
        # Before the install, so that a job that cannot run is refused without that wait.
        plans = make_plans(request)
        installing = Installing(job, self.keepers, self.redact, self.template.end)
        if await installing.run(request):
            plans = make_plans(request)
        if missing := [what for plan in plans for what in unmet_prerequisites(plan, job.environ)]:
            raise JobError(missing[0])
        return plans
