"""Prepares each host for mpirun, and watches for ranks that wait in MPI_Finalize."""

import asyncio
import shutil
import signal
from contextlib import suppress
from tempfile import mkdtemp

import psutil

from trainlaunch.background import any_of
from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import hostname_preload
from trainlaunch.job.job import Job
from trainlaunch.process import signals
from trainlaunch.process.keepers import peer
from trainlaunch.runners.mpi import ssh
from trainlaunch.runners.mpi.rank_main import ADDRESS_VARIABLE
from trainlaunch.runners.plan import HOSTNAME_LIBRARY, SHARED_MEMORY, Hooks, Plan, Site

# A rank that enters MPI_Finalize with code 0 gets this long to exit by itself, as it will if all
# ranks end together.
_EXIT_WAIT = 2.0
# After the last rank has ended, libraries get this long for their work after MPI_Finalize.
_KILL_AFTER = 10.0


def survey(job: Job) -> dict[str, str]:
    """Find the library that makes gethostname() give the job's name for this host, if needed."""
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
    """Give Open MPI a folder for shared memory, which is removed after the launch.

    Ranks that are killed leave their segments behind, and /dev/shm is often small.
    """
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


async def watch_finalizing(site: Site, address: str) -> None:
    """Count a rank as ended once it has only MPI_Finalize left to do (see `rank_main.py`).

    The process lives on until all ranks have ended, because it may still hold messages for them.
    """
    keepers = site.keepers

    async def watch(program: psutil.Process, code: int) -> None:
        ancestry = [program, *program.parents()]
        by_keeper = {process.keeper: process for process in keepers.processes}
        # The nearest keeper is the rank's own. The launcher's keeper is further up.
        for keeper in [ancestor for ancestor in ancestry if ancestor in by_keeper][:1]:
            process = by_keeper[keeper]
            if code == 0:
                await any_of(process.exited, site.halted, timeout=_EXIT_WAIT)
            if process.status is not None:
                return
            keepers.count_as_exited(process, code, ancestry[: ancestry.index(keeper)])
            await site.judged.wait()
            await any_of(process.keeper_gone, site.stopped, timeout=_KILL_AFTER)
            signals.send([program], signal.SIGKILL)

    async def serve(reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, psutil.Error, asyncio.CancelledError):
            if program := peer(link):
                await watch(program, int(await reader.read()))
        link.close()

    server = await asyncio.start_unix_server(serve, f"\0{address}", backlog=4096)
    site.leftovers.callback(server.close)
