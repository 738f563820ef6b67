"""Gets the code onto this host, installs what it needs, and plans its launches."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.diagnose.cause import Cause, Failure
from trainlaunch.diagnose.failure import ending, exit_code
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.planning import make_plans, survey
from trainlaunch.process.keepers import Keepers
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.runners.prerequisites import unmet_prerequisites
from trainlaunch.source.entry import Entry, find_entry
from trainlaunch.source.fetch import fetch_code
from trainlaunch.source.install import explain_install_failure, plan_install
from trainlaunch.source.install_lock import install_lock
from trainlaunch.source.packages import installed_version
from trainlaunch.source.progress import wait_showing_progress
from trainlaunch.warm.template import Template

log = logging.getLogger("trainlaunch")

_LAST_WORDS = 1.0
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
        if await self._install_once(request):
            plans = make_plans(request)
        if missing := [what for plan in plans for what in unmet_prerequisites(plan, job.environ)]:
            raise JobError(missing[0])
        return plans

    async def _install_once(self, request: Request) -> bool:
        job = self.job
        if not job.instance_type.startswith("local") or len(job.hosts) == 1:
            return await self._install(request)
        async with install_lock(request.code):
            if not job.placement.local_run:
                return await self._install(request)
            # They share one Python too: a second install would pull files from under a script.
            done = job.paths.base.with_name(".installed")
            return done.exists() or await self._install(request, done)

    async def _install(self, request: Request, done: Path | None = None) -> bool:
        job = self.job
        install = await in_background(
            lambda: plan_install(request.code, request.entry, job.settings.install, job.environ)
        )
        if install is None:
            return False
        await self.template.end()  # What it has imported may be replaced.
        self.redact.add(install.secrets)
        pip = await self.keepers.start(install.argv, {**job.environ, **install.env}, request.code)
        await wait_showing_progress("installing", pip.exited)
        await pip.drain(_LAST_WORDS)
        await self.keepers.end([pip])
        if done and not pip.status:
            done.touch()
        if pip.status:
            output = pip.output()
            headline = explain_install_failure(output)
            if pip.status < 0:
                headline = f"The install failed: pip {ending(pip.status)}."
            raise Failure(Cause(headline, job.host, detail=output, exit_code=exit_code(pip.status)))
        if (torch := installed_version("torch")) != job.torch_version and job.torch_version:
            log.warning(
                "The install replaced the image's torch %s with %s, which may not fit its drivers "
                "and libraries. To keep the image's, take torch out of the requirements or widen "
                "them.",
                job.torch_version,
                torch,
            )
        return True
