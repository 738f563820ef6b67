"""Brings the compile cache to this host, and stores it again. Trouble here never fails a job."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from trainlaunch.background import any_of, in_background
from trainlaunch.job.compile_cache import find_cache
from trainlaunch.job.job import Job

log = logging.getLogger("trainlaunch")

# A spot instance can vanish unannounced, so the cache is also stored while the job runs.
_INTERVAL = 60.0
# The last save gets this many seconds even if the job has no time left.
_SHORTEST_WAIT = 3.0


class CompileCache:
    """One host's compile cache, from the start of the job to its end."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job = job
        self._scratch = scratch
        self._closing = asyncio.Event()
        self._closed = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        self._link: Path | None = None

    async def open(self) -> Path | None:
        """Restore the cache and start saving it.

        If its folder cannot be written, return that folder, so that no compiler is sent there.
        """
        job = self._job
        if not (cache := find_cache(job)):
            return None
        try:
            cache.folder.mkdir(parents=True, exist_ok=True)
            with TemporaryFile(dir=cache.folder) as draft:
                draft.write(b"writable")
        except OSError as error:
            log.warning(
                "Cannot write to the compile cache %s: %s. This job compiles without it.",
                cache.folder,
                error.strerror,
            )
            return cache.folder

        from trainlaunch.restart.compile_cache.files import link_headers, remove_unfinished
        from trainlaunch.restart.compile_cache.store import Store

        # On the user's own machine the headers need no link, as their folder outlives the job.
        if not job.placement.local_run and "TORCHINDUCTOR_CACHE_DIR" not in job.environ:
            self._link = link_headers(cache.folder)
        if not cache.store:
            await in_background(lambda: remove_unfinished(cache.folder))
            return None
        store = Store(job, cache.folder, cache.store, self._scratch)
        await in_background(store.restore)

        async def keep() -> None:
            while not await any_of(self._closing, timeout=_INTERVAL):
                await in_background(store.save_if_settled)
            await in_background(store.save)
            self._closed.set()

        self._keeping = asyncio.create_task(keep())
        return None

    async def close(self, seconds: float, hurry: asyncio.Event) -> None:
        """Save the cache for the last time. Wait for `seconds` at most, or until `hurry` is set."""
        if self._link:
            with suppress(OSError):
                self._link.unlink()
        if self._keeping:
            self._closing.set()
            await any_of(self._closed, hurry, timeout=max(seconds, _SHORTEST_WAIT))
            if not self._closed.is_set():
                log.warning("There was no time left to store the compile cache.")
