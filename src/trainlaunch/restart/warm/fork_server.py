"""The supervisor's side of a warm start: it runs the fork server, and hands its forks out."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

from trainlaunch import start
from trainlaunch.job.job import Job
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.process.scratch import require_scratch
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")


class ForkServer:
    """The process that has imported torch, if there is one."""

    def __init__(self, job: Job, keepers: Keepers, scratch: Path) -> None:
        self._job = job
        self._keepers = keepers
        self._scratch = scratch
        self._process: Process | None = None

    async def start(self, plan: Plan) -> None:
        if not plan.warm:
            await self.end()
        elif not self._process:
            env = {name: variable for name, variable in plan.env.items() if name != "PYTHONPATH"}
            self._process = await self._keepers.start(
                start.command("trainlaunch.restart.warm.fork_server_main"),
                replace(plan, env=env).environment(self._job.environ),
                # The user's own PYTHONPATH may be relative.
                plan.cwd if plan.rejoin else require_scratch(self._scratch, "warm_start"),
            )

    async def end(self) -> None:
        if process := self._process:
            self._process = None
            keepers = self._keepers
            await keepers.end([process])
            while not keepers.spares.empty():
                keepers.spares.get_nowait()

    async def keeper(self) -> Process | None:
        """A keeper that forks with torch loaded, or None if there is none to be had."""
        fork_server, keepers = self._process, self._keepers
        if fork_server is None:
            return None
        spare = asyncio.ensure_future(keepers.spares.get())
        death = asyncio.ensure_future(fork_server.exited.wait())
        try:
            await asyncio.wait([spare, death], return_when=asyncio.FIRST_COMPLETED)
            if spare.done():
                keepers.processes.append(spare.result())
                return spare.result()
        finally:
            spare.cancel()
            death.cancel()
        if self._process:
            self._process = None
            log.warning("Starting cold: the process that imports torch has ended.")
        return None
