"""Keeps the intermediate-output sync running for the length of the job."""

import asyncio
import logging
from pathlib import Path

from trainlaunch import start
from trainlaunch.background import any_of
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.process.scratch import require_scratch

log = logging.getLogger("trainlaunch")

# The sync looks for the job's end once a second, and then makes one more pass.
_SHORTEST_DRAIN = 3.0


class IntermediateSync:
    def __init__(self, job: Job, keepers: Keepers, scratch: Path) -> None:
        self._job = job
        self._keepers = keepers
        self._scratch = scratch
        self._process: Process | None = None
        self._end_mark = scratch / "ended"

    async def start(self) -> None:
        job = self._job
        destination = job.platform.get("s3_output")
        if not destination:
            return
        if not destination.startswith(("s3://", "file://")):
            raise JobError(
                f"The hyperparameter sagemaker_s3_output is {destination!r}. "
                "Set it to an s3:// URL."
            )
        argv = (*start.command("trainlaunch.job.toolkit"), str(job.paths.base), destination)
        self._process = await self._keepers.start(
            (*argv, job.region or "", str(self._end_mark)),
            job.environ,
            require_scratch(self._scratch, "The sync of intermediate outputs"),
        )
        await self._process.relays[0].drained.wait()

    async def drain(self, seconds: float, hurry: asyncio.Event) -> None:
        if self._process:
            try:
                self._end_mark.touch()
            except OSError:
                seconds = 0
            exited = self._process.exited
            await any_of(exited, hurry, timeout=max(seconds, _SHORTEST_DRAIN))
            if self._process.status != 0:
                log.warning("Some intermediate outputs may not have reached S3.")
