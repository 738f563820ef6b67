"""Gets the code onto this host, installs what it needs, and plans its launches."""

from contextlib import suppress
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.planning import make_plans, survey, unmet_prerequisites
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.source.entry import Entry, find_entry, shell_entry
from trainlaunch.source.fetch import fetch_code
from trainlaunch.supervisor.head_start import HeadStart
from trainlaunch.supervisor.installing import Installing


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
