"""Gets the code onto this host, installs what it needs, and plans its launches."""

import fcntl
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.diagnose.cause import Cause, Failure
from trainlaunch.diagnose.failure import ending, exit_code
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version
from trainlaunch.job.secrets import Redactor
from trainlaunch.planning import make_plans, survey, unmet_prerequisites
from trainlaunch.process.keepers import Keepers
from trainlaunch.process.scratch import require_scratch
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.source.entry import Entry, find_entry, shell_entry
from trainlaunch.source.fetch import fetch_code
from trainlaunch.source.install import plan_install, quicker_ways
from trainlaunch.source.install_commands import CommandResult, Commands, InstallError
from trainlaunch.source.progress import wait_showing_progress
from trainlaunch.supervisor.head_start import HeadStart

log = logging.getLogger("trainlaunch")

# How long we wait for the rest of an installer's output after it has exited, in seconds.
_DRAIN_SECONDS = 1.0


async def prepare(job: Job, head_start: HeadStart, redact: Redactor) -> tuple[Plan, ...]:
    """None of this needs the other hosts, so it begins while they join."""
    for folder in (job.paths.model, job.paths.output_data):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    code = await in_background(
        lambda: fetch_code(
            job.source,
            job.paths.code,
            None if job.replaces_drivers else head_start.scratch / "code",
            region=job.region,
            endpoint_url=job.environ.get("S3_ENDPOINT_URL"),
        )
    )
    request = Request(job, _entry(job, code), code, head_start.scratch, survey(job))
    # Plan before the install too, so that a job which cannot run is refused without that wait.
    plans = make_plans(request)
    installing = Installing(job, head_start.keepers, redact, head_start.end)
    if await installing.run(request):
        await head_start.end()  # In a local run, another host may have done the install.
        plans = make_plans(request)
    if missing := [what for plan in plans for what in unmet_prerequisites(plan, job.environ)]:
        raise JobError(missing[0])
    await head_start.start(plans)
    return plans


def _entry(job: Job, code: Path) -> Entry:
    if job.command and not job.settings.module:
        arguments = (
            job.arguments or job.settings.neuron_precompile_args or job.settings.restart_args
        )
        return shell_entry(job.command, has_arguments=bool(arguments))
    return find_entry(code, job.program, job.settings.module, heeds_setup=not job.replaces_drivers)


@dataclass(frozen=True)
class Installing:
    """One host's install."""

    job: Job
    keepers: Keepers
    redact: Redactor
    before_install: Callable[[], Awaitable[None]]

    async def run(self, request: Request) -> bool:
        """Install, and say whether anything was installed."""
        job = self.job
        if not job.instance_type.startswith("local") or len(job.hosts) == 1:
            return await self._install(request)
        # The hosts of a local job share one code folder, so they take turns to build in it.
        with ExitStack() as stack:
            with suppress(OSError):  # Not every file system has locks.
                folder = os.open(request.code, os.O_RDONLY)
                stack.callback(os.close, folder)
                await in_background(lambda: fcntl.flock(folder, fcntl.LOCK_EX))
            if not job.placement.local_run:
                return await self._install(request)
            # Under `trainlaunch run` they also share one Python, so only the first host installs.
            # A second install would replace files that a running script is using.
            done = job.paths.base.with_name(".installed")
            return done.exists() or await self._install(request, done)

    async def _install(self, request: Request, done: Path | None = None) -> bool:
        job = self.job
        install = await in_background(
            lambda: plan_install(
                request.code,
                request.entry,
                job.settings.install,
                job.environ,
                job.settings.installer,
                job.requirements,
            )
        )
        if install is None:
            return False
        await self.before_install()
        self.redact.add(install.secrets)
        commands = Commands(self._run, request.code, {**job.environ, **install.env})
        try:
            if job.settings.installer == "uv":
                from trainlaunch.source.uv.installer import install_with_uv

                await install_with_uv(install, commands, require_scratch(request.scratch, "uv"))
            else:
                await commands.pip(install.targets)
        except InstallError as error:
            status, output = error.result.status, error.result.output
            cause = Cause(str(error), job.host, detail=output, exit_code=exit_code(status))
            raise Failure(cause) from None
        if done:
            done.touch()
        if advice := quicker_ways(commands.pip_seconds, job.settings.installer, job.environ):
            log.info("%s", advice)
        if (torch := installed_version("torch")) != job.torch_version and job.torch_version:
            log.warning(
                "The install replaced the image's torch %s with %s, which may not fit its drivers "
                "and libraries. To keep the image's, take torch out of the requirements or widen "
                "them.",
                job.torch_version,
                torch,
            )
        return True

    async def _run(
        self, name: str, argv: Sequence[str], env: Mapping[str, str], cwd: Path
    ) -> CommandResult:
        process = await self.keepers.start(argv, env, cwd)
        await wait_showing_progress("installing", process.exited)
        await process.drain(_DRAIN_SECONDS)
        await self.keepers.end([process])
        result = CommandResult(process.status or 0, process.output())
        if result.status < 0:
            raise InstallError(f"The install failed: {name} {ending(result.status)}.", result)
        return result
