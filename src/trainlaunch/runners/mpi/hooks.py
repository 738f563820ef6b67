"""What must be found out and arranged on each host before mpirun starts."""

import shutil
from tempfile import mkdtemp

from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import hostname_preload
from trainlaunch.job.job import Job
from trainlaunch.runners.mpi import ssh
from trainlaunch.runners.mpi.finalize import watch_finalizing
from trainlaunch.runners.mpi.rank_main import ADDRESS_VARIABLE
from trainlaunch.runners.plan import HOSTNAME_LIBRARY, SHARED_MEMORY, Hooks, Plan, Site


def survey(job: Job) -> dict[str, str]:
    misnamed = job.machine.hostname != job.host and not job.placement.local_run
    library = hostname_preload(job.host) if misnamed else None
    return {HOSTNAME_LIBRARY: library} if library else {}


def hooks(plan: Plan) -> Hooks:
    over_ssh = ssh.HOOKS if plan.mpi and plan.mpi.remote_hosts else {}
    return Hooks(before={"prepare for MPI": _prepare, **over_ssh})


async def _prepare(site: Site) -> None:
    _make_shared_memory(site)
    if address := site.plan.env.get(ADDRESS_VARIABLE):
        await watch_finalizing(site, address.value)


def _make_shared_memory(site: Site) -> None:
    """Ranks that are killed leave their segments behind, and /dev/shm is often small."""
    link = site.scratch / SHARED_MEMORY
    try:
        try:
            folder = mkdtemp(prefix="trainlaunch-", dir="/dev/shm")
        except OSError:
            folder = mkdtemp(dir=site.scratch)
        site.leftovers.callback(shutil.rmtree, folder, ignore_errors=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
    except OSError as error:
        raise JobError(
            f"Open MPI needs a folder for temporary files: {error.strerror}. "
            "Make /tmp writable, or set TMPDIR to a folder that is."
        ) from None
