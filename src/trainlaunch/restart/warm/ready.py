"""The supervisor's side of ready ranks: when they start, when they are dropped, and their use."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from trainlaunch.background import in_background
from trainlaunch.hardware.counters import oom_kills, read_room
from trainlaunch.job.job import Job
from trainlaunch.job.text import readable_size
from trainlaunch.probe import as_main, bootstrap, quick_exit
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.ranks.rank import Rank
from trainlaunch.restart.warm.early_launcher import EarlyLauncher
from trainlaunch.restart.warm.late_imports import ImportSamples, preload_advice
from trainlaunch.restart.warm.link import is_ours
from trainlaunch.restart.warm.standby import Standby
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

# They start when the first running rank has imported nothing for this long. The advice on
# `preload` waits for longer, as it is given only once.
_QUIET, _QUIET_FOR_ADVICE = 2.0, 15.0
# The share of the memory that must stay available for them to start, and for them to be kept.
_AMPLE, _SHORT = 1 / 4, 1 / 8
_MEMORY_INTERVAL = 0.5
# What each is taken to cost, until the first is ready.
_GUESS = 2**29
# After they were dropped. It doubles each time.
_PAUSE = 30.0
# Silence in the middle of an import: while the job trains, and while a restart waits.
_STUCK, _STUCK_AT_RESTART = 60.0, 5.0


@dataclass(frozen=True)
class Seat:
    """How a rank of the next attempt is to be started."""

    script: tuple[str, ...]
    env: Mapping[str, str]
    prefix: str


class _Dropped(Exception):
    pass


class ReadyRanks:
    """For all attempts at one plan."""

    def __init__(
        self, job: Job, plan: Plan, keepers: Keepers, launcher: EarlyLauncher, scratch: Path
    ) -> None:
        # Those that the kernel has killed for memory. Its count must not be held against a rank.
        self.oom_victims = 0
        self.failure_mark = scratch / "failed"
        self._job = job
        self._plan = plan
        self._keepers = keepers
        self._launcher = launcher
        self._job_folders = [plan.code_folder, str(job.paths.base)]
        # For the attempt after the one that runs. And, as that begins, what was foreseen for it.
        self._seats: dict[int, Seat] = {}
        self._foreseen: dict[int, Seat] = {}
        self._standbys: dict[int, Standby] = {}
        # The import statements that must not be done ahead.
        self._stops_before: set[str] = set()
        self._may_advise = job.host == job.peers[0]
        self._quiet = asyncio.Event()
        self._cost = _GUESS
        self._turns = asyncio.Semaphore(max(1, len(os.sched_getaffinity(0)) // 2))
        self._tasks: list[asyncio.Task[None]] = []

    def note_failure(self) -> None:
        with suppress(OSError):
            self.failure_mark.touch()

    def expect(self, rank: Rank, seat: Seat) -> None:
        """A rank has been started, and may be started once more."""
        if not self._seats:
            self._quiet = asyncio.Event()
            self._tasks.append(asyncio.create_task(self._follow_imports(rank, seat)))
        self._seats[rank.number] = seat
        if len(self._seats) == self._plan.local_ranks:
            self._tasks.append(asyncio.create_task(self._keep_ready()))

    async def hurry(self) -> None:
        """The attempt is over. Those that there are finish the import that they are at."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
            for standby in self._standbys.values():
                standby.claim()
        with suppress(OSError):
            self.failure_mark.unlink()
        self._foreseen |= self._seats
        self._seats = {}

    async def take(self, rank: int, env: Mapping[str, str]) -> Process | None:
        """The process that is to be this rank, once `go` is called."""
        seat = self._foreseen.pop(rank, None)
        if not (standby := self._standbys.get(rank)):
            return None
        # A fork of the fork server is further on than one that has not come to torch.
        is_ahead = standby.news.get("has_torch") or standby.idle.is_set() or not self._plan.warm
        fits = seat and _foreseeable(seat.env) == _foreseeable(env)
        if is_ahead and fits and await standby.wait_for(standby.claimed, _STUCK_AT_RESTART):
            return standby.process
        self._standbys.pop(rank).release()
        return None

    def go(self, rank: int, env: Mapping[str, str]) -> bool:
        standby = self._standbys.pop(rank, None)
        return bool(standby and standby.go(env))

    async def _follow_imports(self, rank: Rank, seat: Seat) -> None:
        samples = ImportSamples(rank)

        def advise() -> None:
            with suppress(OSError, ValueError):
                advice = preload_advice(samples.seconds, seat.script, seat.env, self._job_folders)
                # A longer list would not help ranks that cannot get through the present one.
                if advice and not self._stops_before:
                    log.info("%s", advice)

        try:
            await samples.follow(_QUIET)
            self._quiet.set()
            if self._may_advise:
                await samples.follow(_QUIET_FOR_ADVICE)
        finally:
            if self._may_advise:
                await asyncio.wait([in_background(advise)], timeout=_QUIET)
            self._may_advise = False

    async def _keep_ready(self) -> None:
        pause = _PAUSE
        # Sooner, they would take cores and memory from the start of the attempt that runs.
        await self._quiet.wait()
        while True:
            kills = oom_kills()
            try:
                await self._hold_all()
            except _Dropped as why:
                log.info("Dropped the next attempt's ready ranks: %s.", why)
            except Exception as error:  # They are never worth the job.
                log.warning("The next attempt's ranks cannot be made ready: %s.", error)
                pause = float("inf")
            standbys = list(self._standbys.values())
            self._standbys.clear()
            for standby in standbys:
                standby.release()
            killed = sum(s.process.status == -signal.SIGKILL for s in standbys if s.process)
            self.oom_victims += min(killed, (oom_kills() or 0) - (kills or 0))
            await asyncio.gather(self._launcher.end(), *(standby.end() for standby in standbys))
            await asyncio.sleep(pause)
            pause *= 2

    async def _hold_all(self) -> None:
        """The first goes alone. It shows what each costs, and where they must stop."""
        ready = {rank: asyncio.Event() for rank in self._seats}
        first, *others = ready
        tasks: list[asyncio.Task[None]] = []
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

        async def fill() -> None:
            for ranks, missing in (([first], len(ready)), (others, len(others))):
                await self._await_room(missing * self._cost)
                start(*(self._hold(rank, ready[rank]) for rank in ranks))
                for rank in ranks:
                    await ready[rank].wait()
                self._cost = await in_background(partial(_memory, self._standbys[first]))
            await self._launcher.start(self._plan, is_spare=True)
            await self._announce()

        def start(*work: Coroutine[Any, Any, None]) -> None:
            for task in map(asyncio.create_task, work):
                task.add_done_callback(ended.put_nowait)
                tasks.append(task)

        start(fill(), self._watch_memory())
        try:
            while True:
                (await ended.get()).result()
        finally:
            for task in tasks:
                task.cancel()

    async def _await_room(self, size: int) -> None:
        while size and (room := read_room()).available - size < _AMPLE * room.total:
            _tell_once(
                "The next attempt's ranks are not made ready while memory is short: a quarter of "
                "it must stay available."
            )
            await asyncio.sleep(4 * _MEMORY_INTERVAL)

    async def _watch_memory(self) -> None:
        while (room := read_room()).available >= _SHORT * room.total or not self._standbys:
            await asyncio.sleep(_MEMORY_INTERVAL)
        raise _Dropped(f"only {readable_size(room.available)} of memory is available")

    async def _hold(self, rank: int, ready: asyncio.Event) -> None:
        while True:
            async with self._turns:
                self._standbys[rank] = standby = Standby(self._keepers)
                await self._start(standby, self._seats[rank])
                is_ready = await standby.wait_for(standby.idle, _STUCK)
            if is_ready:
                ready.set()
                await standby.wait_for_end()
            assert standby.process
            status = standby.process.status
            if status == -signal.SIGKILL or standby.process.keeper_gone.is_set():
                raise _Dropped("one was killed")
            await standby.end()
            self._learn_from(standby.news, status)

    async def _start(self, standby: Standby, seat: Seat) -> None:
        job, plan = self._job, self._plan
        order = {
            "is_spare": True,
            "env": seat.env,
            "stops_before": list(self._stops_before),
            "job_folders": self._job_folders,
        }
        # It starts as the fork server does: with no probe, and without the code on its path.
        ours = ("PYTHONPATH", bootstrap.VARIABLE, quick_exit.VARIABLE, as_main.PRELOAD_VARIABLE)
        env = {name: value for name, value in seat.env.items() if name not in ours}
        if "PYTHONPATH" in job.environ:
            env["PYTHONPATH"] = job.environ["PYTHONPATH"]
        await standby.start(
            "restart.warm.ready_rank", seat.script, env, plan.cwd, order, seat.prefix
        )

    def _learn_from(self, news: dict[str, Any], status: int | None) -> None:
        if "unfit" in news:
            raise ValueError(news["unfit"])
        if not (statement := news.get("importing")):
            raise _Dropped("one has ended")
        why = news.get("why", "it does not end" if status is None else "it ends the process")
        if statement not in self._stops_before:
            self._stops_before.add(statement)
            reason = why.partition("\n")[0][:300].rstrip(".")
            log.info("Ready ranks stop before `%s`: %s.", statement[:100], reason)

    async def _announce(self) -> None:
        standbys = list(self._standbys.values())
        size = await in_background(lambda: sum(map(_memory, standbys)))
        names = (name for standby in standbys for name in standby.news.get("idle", ()))
        log.info(
            "The next attempt's ranks are ready, with %s imported. They take %s.",
            ", ".join(dict.fromkeys(names)) or "nothing",
            readable_size(size),
        )


def _foreseeable(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not is_ours(name)}


def _memory(standby: Standby) -> int:
    with suppress(psutil.Error):
        if standby.process and standby.process.handle:
            return int(standby.process.handle.memory_full_info().pss)
    return _GUESS


@cache
def _tell_once(text: str) -> None:
    log.info("%s", text)
