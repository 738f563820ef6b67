"""Gets the code onto this host, installs what it needs, and plans its launches."""

import logging
from contextlib import suppress
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.failure import ending, exit_code
from trainlaunch.errors import JobError
from trainlaunch.planning import make_plans
from trainlaunch.runners.prerequisites import unmet_prerequisites
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.source.entry import find_entry
from trainlaunch.source.fetch import fetch_code
from trainlaunch.source.install import explain_install_failure, plan_install
from trainlaunch.source.packages import installed_version
from trainlaunch.source.progress import wait_showing_progress
from trainlaunch.source.install_lock import install_lock
from trainlaunch.supervise.context import Context

log = logging.getLogger("trainlaunch")

_LAST_WORDS = 1.0


async def prepare(context: Context) -> tuple[Plan, ...]:
    job = context.job
    for folder in (job.paths.model, job.paths.output_data):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    code = await in_background(
        lambda: fetch_code(
            job.source,
            job.paths.code,
            context.scratch / "code",
            region=job.region,
            endpoint_url=job.environ.get("S3_ENDPOINT_URL"),
        )
    )
    entry = find_entry(code, job.program, job.settings.module)
    request = Request(job, entry, code, context.scratch)
    # Before the install, so that a job that cannot run is refused without that wait.
    plans = make_plans(request)
    if await _install_in_turn(context, request):
        plans = make_plans(request)
    if missing := [need for plan in plans for need in unmet_prerequisites(plan, job.environ)]:
        raise JobError(missing[0])
    return plans


async def _install_in_turn(context: Context, request: Request) -> bool:
    job = context.job
    if not job.instance_type.startswith("local") or len(job.hosts) == 1:
        return await _install(context, request)
    async with install_lock(request.code):
        if not job.placement.local_run:
            return await _install(context, request)
        # These hosts share one Python too: a second install would pull files from under a script.
        done = job.paths.base.with_name(".installed")
        return done.exists() or await _install(context, request, done)


async def _install(context: Context, request: Request, done: Path | None = None) -> bool:
    job = context.job
    install = await in_background(
        lambda: plan_install(request.code, request.entry, job.settings.install, job.environ)
    )
    if install is None:
        return False
    await context.template.end()  # What it has imported may be replaced.
    context.redact.add(install.secrets)
    pip = await context.keepers.start(install.argv, {**job.environ, **install.env}, request.code)
    await wait_showing_progress("installing", pip.exited)
    await pip.drain(_LAST_WORDS)
    await context.keepers.end([pip])
    if done and not pip.status:
        done.touch()
    if pip.status:
        output = pip.output()
        headline = explain_install_failure(output)
        if pip.status < 0:
            headline = f"The install failed: pip {ending(pip.status)}."
        context.report(Cause(headline, job.host, detail=output, exit_code=exit_code(pip.status)))
    elif (torch := installed_version("torch")) != job.torch_version and job.torch_version:
        log.warning(
            "The install replaced the image's torch %s with %s, which may not fit its drivers "
            "and libraries. To keep the image's, take torch out of the requirements or widen them.",
            job.torch_version,
            torch,
        )
    return True
