"""Starts the import of torch, which takes longest, before the rest of the supervisor is loaded."""

import sys
from contextlib import suppress

from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.planning import make_plans
from trainlaunch.process.keepers import Keepers
from trainlaunch.process.scratch import make_scratch
from trainlaunch.restart.warm.standby import EarlyLauncher, ForkServer
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.source.entry import Entry

_ANY_SCRIPT = Entry((sys.executable, "train.py"), ("train.py",))


class HeadStart:
    """Holds the two processes that import torch early: the fork server and the launcher."""

    def __init__(self, job: Job, keepers: Keepers) -> None:
        self.keepers = keepers
        self.scratch = make_scratch(job.paths.base)
        self.fork_server = ForkServer(job, self.keepers, self.scratch)
        self.launcher = EarlyLauncher(job, self.keepers, self.scratch)
        self._job = job

    async def guess(self) -> None:
        """The code is not here yet, so this guesses that the entry point is Python."""
        request = Request(self._job, _ANY_SCRIPT, self._job.paths.code, self.scratch)
        with suppress(JobError):  # It is raised again when the real plans are made.
            await self.start(make_plans(request))

    async def start(self, plans: tuple[Plan, ...]) -> None:
        await self.fork_server.start(plans[-1])
        await self.launcher.start(plans[0])

    async def end(self) -> None:
        """End both processes, as an install may replace what they have imported."""
        await self.fork_server.end()
        await self.launcher.end()
