"""The supervisor's side of ready ranks: when they start, are dropped, and are used.

They start once a running rank has finished importing, which we learn by sampling its stack. The
same samples give the log's advice on `preload`.
"""

import asyncio
import logging
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.machinery import PathFinder
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from trainlaunch.background import in_background
from trainlaunch.diagnose.wording import duration
from trainlaunch.hardware.memory import oom_kills, read_free_memory
from trainlaunch.job.job import Job
from trainlaunch.job.text import readable_size
from trainlaunch.probe import as_main, bootstrap, quick_exit
from trainlaunch.probe.link import IMPORTS
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.ranks.rank import Rank
from trainlaunch.restart.warm.link import is_ours
from trainlaunch.restart.warm.opening import Import, Ownership, code_folders, opening_imports
from trainlaunch.restart.warm.standby import EarlyLauncher, Standby
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

# Ready ranks start when the first running rank has imported nothing for this many seconds. The
# advice on `preload` waits longer, as it is given only once.
_QUIET, _QUIET_FOR_ADVICE = 2.0, 15.0
# This share of the memory must stay available for ready ranks to start, and for them to be kept.
_AMPLE, _SHORT = 1 / 4, 1 / 8
_MEMORY_INTERVAL = 0.5
# Each is taken to need this many bytes, until the first has been measured.
_GUESSED_MEMORY = 2**29
# Dropped ranks are started again after this many seconds. The pause doubles each time.
_PAUSE_AFTER_DROP = 30.0
# An import is stuck after this many seconds of silence: while the job trains, and at a restart.
_STUCK, _STUCK_AT_RESTART = 60.0, 5.0

_SAMPLE_INTERVAL = 0.05
# A probe may take this many seconds to answer, as a native library holds the GIL while it loads.
_ANSWER_PATIENCE = 120.0
# Late imports get a line in the log if they take `_MUCH` seconds, and one module is named in that
# line if it takes `_COSTLY` seconds.
_MUCH, _COSTLY = 0.5, 0.1

# This is the file and line of each module that a thread is running, from the script inwards.
_Modules = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class RankCommand:
    """How a rank of the next attempt is to be started."""

    script: tuple[str, ...]
    env: Mapping[str, str]
    prefix: str


class _Dropped(Exception):
    """The ready ranks must be given up for now. The message says why."""


class ReadyRanks:
    """Keeps one standby ready for each of the host's ranks, through all attempts at one plan."""

    def __init__(
        self, job: Job, plan: Plan, keepers: Keepers, launcher: EarlyLauncher, scratch: Path
    ) -> None:
        # This counts ready ranks that the kernel killed for memory, so that no real rank is blamed.
        self.oom_victims = 0
        self.failure_mark = scratch / "failed"
        self._job = job
        self._plan = plan
        self._keepers = keepers
        self._launcher = launcher
        self._job_folders = [plan.code_folder, str(job.paths.base)]
        # `_commands` are for the attempt after the running one. They move to `_expected` when that
        # attempt begins, to be compared with what its ranks really get.
        self._commands: dict[int, RankCommand] = {}
        self._expected: dict[int, RankCommand] = {}
        self._standbys: dict[int, Standby] = {}
        # Ready ranks stop before these import statements, which must not be done ahead.
        self._stops_before: set[str] = set()
        self._may_advise = job.host == job.peers[0]
        self._quiet = asyncio.Event()
        self._cost = _GUESSED_MEMORY
        self._import_slots = asyncio.Semaphore(max(1, len(os.sched_getaffinity(0)) // 2))
        self._tasks: list[asyncio.Task[None]] = []

    def note_failure(self) -> None:
        with suppress(OSError):
            self.failure_mark.touch()

    def expect(self, rank: Rank, command: RankCommand) -> None:
        """Note that `rank` has been started, and that a restart would start it with `command`."""
        if not self._commands:
            self._quiet = asyncio.Event()
            self._tasks.append(asyncio.create_task(self._follow_imports(rank, command)))
        self._commands[rank.number] = command
        if len(self._commands) == self._plan.local_ranks:
            self._tasks.append(asyncio.create_task(self._keep_ready()))

    async def hurry(self) -> None:
        """The attempt is over, so have each ready rank stop after the import that it is doing."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
            for standby in self._standbys.values():
                standby.claim()
        with suppress(OSError):
            self.failure_mark.unlink()
        self._expected |= self._commands
        self._commands = {}

    async def take(self, rank: int, env: Mapping[str, str]) -> Process | None:
        """Return the ready process for this rank, if one fits. It runs once `go` is called."""
        command = self._expected.pop(rank, None)
        if not (standby := self._standbys.get(rank)):
            return None
        # A fork of the fork server is further ahead than a ready rank that has not imported torch.
        is_ahead = standby.news.get("has_torch") or standby.idle.is_set() or not self._plan.warm
        fits = command and _without_ours(command.env) == _without_ours(env)
        if is_ahead and fits and await standby.wait_for(standby.claimed, _STUCK_AT_RESTART):
            return standby.process
        self._standbys.pop(rank).release()
        return None

    def go(self, rank: int, env: Mapping[str, str]) -> bool:
        standby = self._standbys.pop(rank, None)
        return bool(standby and standby.go(env))

    async def _follow_imports(self, rank: Rank, command: RankCommand) -> None:
        samples = ImportSamples(rank)

        def advise() -> None:
            with suppress(OSError, ValueError):
                advice = preload_advice(
                    samples.seconds, command.script, command.env, self._job_folders
                )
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
        pause = _PAUSE_AFTER_DROP
        # Any sooner, they would take cores and memory from the running attempt's own start.
        await self._quiet.wait()
        while True:
            kills = oom_kills()
            try:
                await self._prepare_all()
            except _Dropped as why:
                log.info("Dropped the next attempt's ready ranks: %s.", why)
            except Exception as error:  # A fault in ready ranks must never fail the job.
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

    async def _prepare_all(self) -> None:
        """Start the ready ranks and keep them. The first goes alone, to show how much memory each
        takes and where they must stop.
        """
        ready = {rank: asyncio.Event() for rank in self._commands}
        first, *others = ready
        tasks: list[asyncio.Task[None]] = []
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

        async def fill() -> None:
            for ranks, missing in (([first], len(ready)), (others, len(others))):
                await self._await_room(missing * self._cost)
                start(*(self._prepare(rank, ready[rank]) for rank in ranks))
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
        while size and (room := read_free_memory()).available - size < _AMPLE * room.total:
            _tell_once(
                "The next attempt's ranks are not made ready while memory is short: a quarter of "
                "it must stay available."
            )
            await asyncio.sleep(4 * _MEMORY_INTERVAL)

    async def _watch_memory(self) -> None:
        while (room := read_free_memory()).available >= _SHORT * room.total or not self._standbys:
            await asyncio.sleep(_MEMORY_INTERVAL)
        raise _Dropped(f"only {readable_size(room.available)} of memory is available")

    async def _prepare(self, rank: int, ready: asyncio.Event) -> None:
        """Keep one rank ready. If it refuses an import, start another that stops before that."""
        while True:
            async with self._import_slots:
                self._standbys[rank] = standby = Standby(self._keepers)
                await self._start(standby, self._commands[rank])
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

    async def _start(self, standby: Standby, command: RankCommand) -> None:
        job, plan = self._job, self._plan
        order = {
            "is_spare": True,
            "env": command.env,
            "stops_before": list(self._stops_before),
            "job_folders": self._job_folders,
        }
        # The process starts as the fork server does: with no probe, and no user code on its path.
        ours = ("PYTHONPATH", bootstrap.VARIABLE, quick_exit.VARIABLE, as_main.PRELOAD_VARIABLE)
        env = {name: value for name, value in command.env.items() if name not in ours}
        if "PYTHONPATH" in job.environ:
            env["PYTHONPATH"] = job.environ["PYTHONPATH"]
        await standby.start(
            "trainlaunch.restart.warm.ready_rank",
            command.script,
            env,
            plan.cwd,
            order,
            command.prefix,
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


class ImportSamples:
    """Samples what one running rank imports, from its start until its first step."""

    def __init__(self, rank: Rank) -> None:
        self.seconds = defaultdict[_Modules, float](float)
        self._rank = rank
        self._sampled = self._imported = time.monotonic()

    async def follow(self, quiet: float) -> None:
        """Return once the rank has imported nothing for `quiet` seconds, or has made a step."""
        while not ((probe := self._rank.own_probe) and probe.has_stepped):
            await asyncio.sleep(_SAMPLE_INTERVAL)
            modules = probe.modules if probe and await probe.ask(IMPORTS, _ANSWER_PATIENCE) else ()
            now = time.monotonic()
            if len(modules) > 1:
                self.seconds[modules] += now - self._sampled
                self._imported = now
            self._sampled = now
            if now - self._imported >= quiet:
                return


def preload_advice(
    seconds: Mapping[_Modules, float],
    argv: Sequence[str],
    env: Mapping[str, str],
    job_folders: Sequence[str],
) -> str | None:
    """Return the line for the log, if much importing has followed the script's opening imports.

    The first of `job_folders` is the rank's working directory.
    """
    if sum(seconds.values()) < _MUCH:
        return None
    cwd, preload = job_folders[0], as_main.preloads(env)
    named = [os.path.join(cwd, entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep)]
    path = [*code_folders(argv, env, cwd), *named, *sys.path]
    is_users = Ownership(job_folders, preload, path).is_users
    opening = list(opening_imports(argv, cwd, preload, path, lambda _, file: is_users(file)))
    places = {(_real(one.file), one.line) for one in opening}
    late = defaultdict[str, float](float)
    for modules, spent in seconds.items():
        for (importer, line), (file, _) in pairwise(modules):
            if os.path.isfile(file) and not is_users(file):
                if (_real(importer), line) not in places:
                    late[_module_name(file, path)] += spent
                break
    costly = [
        name
        for name, spent in late.items()
        if spent >= _COSTLY and name and name.partition(".")[0] not in sys.stdlib_module_names
    ]
    if (total := sum(map(late.__getitem__, costly))) < _MUCH:
        return None
    # The list comes before the script's own imports, so it repeats those to keep their order.
    early = (name for one in opening if not one.is_standard for name in _modules_of(one, path))
    names = [*preload, *early, *costly]
    return (
        f"The script spent {duration(total)} on imports after its opening ones, and so would each "
        "restart. If none of its lines must run before them, have them done ahead with "
        f"preload={','.join(dict.fromkeys(names))}"
    )


def _without_ours(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not is_ours(name)}


def _memory(standby: Standby) -> int:
    with suppress(psutil.Error):
        if standby.process and standby.process.handle:
            return int(standby.process.handle.memory_full_info().pss)
    return _GUESSED_MEMORY


@cache
def _tell_once(text: str) -> None:
    log.info("%s", text)


def _modules_of(one: Import, path: Sequence[str]) -> Iterator[str]:
    yield one.module
    folders = [os.path.join(entry, *one.module.split(".")) for entry in path]
    yield from (f"{one.module}.{it}" for it in one.names if PathFinder.find_spec(it, folders))


def _real(file: str) -> str:
    return file if file == as_main.PRELOAD_FILE else os.path.realpath(file)


def _module_name(file: str, path: Sequence[str]) -> str:
    """Return the name of the module in `file`, or "" if the file is not on the path."""
    inside = (os.path.relpath(file, entry) for entry in path if entry)
    relative = min((it for it in inside if not it.startswith("..")), key=len, default="")
    return relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
