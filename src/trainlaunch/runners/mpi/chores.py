"""What hosts must arrange with each other before a launch."""

import shutil
from tempfile import mkdtemp

from trainlaunch.errors import JobError
from trainlaunch.runners.mpi.rank_main import ADDRESS_VARIABLE
from trainlaunch.runners.mpi.launch import SHARED_MEMORY
from trainlaunch.runners.plan import Plan
from trainlaunch.supervise.context import Context
from trainlaunch.runners.mpi.finalize import watch_finalizing
from trainlaunch.process.scratch import restore_scratch


async def meet(context: Context, plan: Plan) -> None:
    """Processes that are started here end with the launch."""
    context.leftovers.close()
    restore_scratch(context.scratch)
    if plan.mpi is None:
        # No host may still hold the last launch's port or store.
        await context.team.exchange()
        return
    await context.team.do(_prepare_mpi(context, plan))
    if plan.mpi.remote_hosts:
        from trainlaunch.runners.mpi.ssh import connect_hosts

        await connect_hosts(context, plan, plan.mpi)


async def _prepare_mpi(context: Context, plan: Plan) -> None:
    _make_shared_memory(context)
    if address := plan.env.get(ADDRESS_VARIABLE):
        await watch_finalizing(context, address.value)


def _make_shared_memory(context: Context) -> None:
    """Ranks that are killed leave their segments behind, and /dev/shm is often small."""
    link = context.scratch / SHARED_MEMORY
    try:
        try:
            folder = mkdtemp(prefix="trainlaunch-", dir="/dev/shm")
        except OSError:
            folder = mkdtemp(dir=context.scratch)
        context.leftovers.callback(shutil.rmtree, folder, ignore_errors=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
    except OSError as error:
        raise JobError(
            f"Open MPI needs a folder for temporary files: {error.strerror}. "
            "Make /tmp writable, or set TMPDIR to a folder that is."
        ) from None
