"""Counts a rank as ended when all that it has left to do is MPI_Finalize (see `rank_main.py`).

It lives on until all ranks have ended, because it may still hold messages for them.
"""

import asyncio
import signal
from contextlib import suppress

import psutil

from trainlaunch.background import any_of
from trainlaunch.process import signals
from trainlaunch.process.keepers import peer
from trainlaunch.runners.plan import Site

# Where all ranks end together, they get this long to exit by themselves.
_PATIENCE = 2.0
# From the end of the last rank, for libraries that have work to do after MPI_Finalize.
_LAST_PATIENCE = 10.0


async def watch_finalizing(site: Site, address: str) -> None:
    keepers = site.keepers

    async def watch(program: psutil.Process, code: int) -> None:
        line = [program, *program.parents()]
        keeping = {process.keeper: process for process in keepers.processes}
        # The nearest keeper is the rank's. The launcher's is above it.
        for keeper in [ancestor for ancestor in line if ancestor in keeping][:1]:
            process = keeping[keeper]
            if code == 0:
                await any_of(process.exited, site.halted, timeout=_PATIENCE)
            if process.status is not None:
                return
            keepers.count_as_exited(process, code, line[: line.index(keeper)])
            await site.judged.wait()
            await any_of(process.keeper_gone, site.stopped, timeout=_LAST_PATIENCE)
            signals.send([program], signal.SIGKILL)

    async def serve(reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, psutil.Error, asyncio.CancelledError):
            if program := peer(link):
                await watch(program, int(await reader.read()))
        link.close()

    server = await asyncio.start_unix_server(serve, f"\0{address}", backlog=4096)
    site.leftovers.callback(server.close)
