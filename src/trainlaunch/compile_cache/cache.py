"""Brings the compile cache to this host, and stores it again. Trouble here never fails a job."""

import asyncio
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

from trainlaunch.background import any_of, in_background
from trainlaunch.compile_cache.location import Cache, find_cache
from trainlaunch.runners.plan import Plan
from trainlaunch.supervise.context import Context

log = logging.getLogger("trainlaunch")

# A spot instance can vanish unannounced, so the cache is also stored while the job runs.
_INTERVAL = 60.0
_SHORTEST_WAIT = 3.0


class CompileCache:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._closing = asyncio.Event()
        self._closed = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        self._link: Path | None = None

    async def open(self, plans: tuple[Plan, ...]) -> tuple[Plan, ...]:
        """Return the plans, less the cache's variables if its folder cannot be used."""
        job = self._context.job
        if not (cache := find_cache(job)):
            return plans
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
            return tuple(_without(cache, plan) for plan in plans)

        from trainlaunch.compile_cache.files import link_headers, remove_unfinished
        from trainlaunch.compile_cache.store import Store

        # On the user's own machine, the headers' usual place outlives the job.
        if not job.placement.local_run and "TORCHINDUCTOR_CACHE_DIR" not in job.environ:
            self._link = link_headers(cache.folder)
        if not cache.store:
            await in_background(lambda: remove_unfinished(cache.folder))
            return plans
        store = Store(job, cache.folder, cache.store, self._context.scratch)
        await in_background(store.restore)

        async def keep() -> None:
            while not await any_of(self._closing, timeout=_INTERVAL):
                await in_background(store.save_if_settled)
            await in_background(store.save)
            self._closed.set()

        self._keeping = asyncio.create_task(keep())
        return plans

    async def close(self, seconds: float) -> None:
        if self._link:
            with suppress(OSError):
                self._link.unlink()
        if self._keeping:
            self._closing.set()
            await any_of(self._closed, self._context.hurry, timeout=max(seconds, _SHORTEST_WAIT))
            if not self._closed.is_set():
                log.warning("There was no time left to store the compile cache.")


def _without(cache: Cache, plan: Plan) -> Plan:
    inside = f"{cache.folder}{os.sep}"
    env = {name: given for name, given in plan.env.items() if not given.value.startswith(inside)}
    return replace(plan, env=env)
