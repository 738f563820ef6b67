"""Lets the background children of ranks that have ended finish, and names those that do not."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from trainlaunch.background import all_of
from trainlaunch.hardware.activity import Census
from trainlaunch.hardware.network import read_traffic
from trainlaunch.job.secrets import MASKED
from trainlaunch.job.settings import Settings
from trainlaunch.process import signals
from trainlaunch.process.keepers import Process
from trainlaunch.process.stopping import Stopping
from trainlaunch.process.writing import RECENT, Kills, is_saving, open_for_writing

log = logging.getLogger("trainlaunch")

# Python's own helpers outlive a script by a moment, and are not worth a line in the log.
_QUIET = 0.5
_INTERVAL = 0.1
# Children that have done no work for this long are taken for servers and monitors.
_IDLE = 5.0
# What a monitor uses stays below this share of a core, and these bytes a second.
_WORKING_CPU, _WORKING_IO = 0.25, 2**19
LOADER_WORKER = "pt_data_worker"


class Linger:
    """After success or a stop, it waits for the children that hold a rank's output.

    After a stop or a failure, it waits for any child, for as long as one of them is at work.
    """

    def __init__(
        self,
        ranks: Sequence[Process],
        settings: Settings,
        stopping: Stopping,
        kills: Kills,
        *,
        failed: bool,
    ) -> None:
        self._settings = settings
        self._stopping = stopping
        self._ranks = ranks
        self._failed = failed
        self._relays = [relay for rank in ranks for relay in rank.relays]
        self._kills = kills
        self._start = self._worked = self._sampled = time.monotonic()
        self._io, self._cpu = 0, 0.0

    async def run(self) -> None:
        self._kill_loader_workers()
        drained = [relay.drained for relay in self._relays]
        announced = False
        while (waited := time.monotonic() - self._start) < self._limit():
            all_closed = await all_of(*drained, timeout=_INTERVAL)
            # A child that is just detaching itself can slip through one look, but not two.
            children = self._children() or ([] if all_closed else self._children())
            awaited = self._awaited(children)
            if not children or (waited > _QUIET and not awaited):
                self._kill(children, "the script had left it running")
                return
            if waited > _QUIET and not announced:
                announced = True
                self._announce(awaited)
            await asyncio.sleep(_INTERVAL if all_closed else 0)
        self._kill(self._children(), f"it was still running after {self._setting()}")

    @property
    def _is_cut_short(self) -> bool:
        return self._failed or self._stopping.begun.is_set()

    def _limit(self) -> float:
        """Seconds from our start."""
        settings, stopping = self._settings, self._stopping
        limits = [0 if stopping.hurry.is_set() else settings.linger]
        limits += [settings.stop_grace] if self._failed else []
        return min(*limits, stopping.deadline - self._start)

    def _setting(self) -> str:
        return "linger" if self._limit() == self._settings.linger else "stop_grace"

    def _children(self) -> list[psutil.Process]:
        # After success, a program that waits in MPI_Finalize may have work to do behind it.
        return [
            child
            for rank in self._ranks
            for child in signals.descendants(rank.keeper)
            if signals.is_alive(child) and not (self._is_cut_short and child in rank.finalizing)
        ]

    def _awaited(self, children: list[psutil.Process]) -> list[psutil.Process]:
        if self._is_cut_short and children and self._at_work(children):
            return children
        inodes = {relay.inode for relay in self._relays}
        return [] if self._failed else [c for c in children if signals.holds_pipe(c, inodes)]

    def _at_work(self, children: list[psutil.Process]) -> bool:
        now = time.monotonic()
        if now - self._sampled > 1:
            census = Census()
            pids = [pid for rank in self._ranks for pid in census.below(rank.keeper.pid)]
            usage = census.usage(pids, read_traffic().sockets)
            cpu = sum(counts.cpu for counts in usage.processes.values())
            io = sum(counts.called + counts.paged for counts in usage.processes.values())
            io += sum(usage.sockets.values())
            seconds = now - self._sampled
            works = (
                cpu - self._cpu > _WORKING_CPU * seconds or io - self._io > _WORKING_IO * seconds
            )
            # After a stop, a child may pause in the middle of its file for as long as it likes.
            within = RECENT if self._failed else math.inf
            saves = any(is_saving(child, appending=True, within=within) for child in children)
            if saves or (self._io and works):
                self._worked = now
            self._io, self._cpu, self._sampled = io, cpu, now
        return now - self._worked < _IDLE

    def _announce(self, awaited: list[psutil.Process]) -> None:
        names = ", ".join(map(self._kills.name, awaited))
        text = "Waiting up to %.3g s (%s) for background processes: %s"
        log.info(text, self._limit(), self._setting(), names, extra=MASKED)

    def _kill_loader_workers(self) -> None:
        """They have nobody to serve, and would take 5 s to notice."""
        workers = []
        for child in self._children():
            with suppress(psutil.Error):
                workers += [child] * (child.name() == LOADER_WORKER)
        if workers:
            who = f"{len(workers)} data-loader worker(s)"
            self._kills.note(who, "their rank had ended", open_for_writing(workers))
            signals.send(workers, signal.SIGKILL)

    def _kill(self, children: list[psutil.Process], why: str) -> None:
        # Ranks in MPI_Finalize have ended already, as far as the script goes.
        finalizing = [process for rank in self._ranks for process in rank.finalizing]
        children = [child for child in children if child not in finalizing]
        for child in children:
            self._kills.note(self._kills.name(child), why, open_for_writing([child]))
        signals.send(children, signal.SIGKILL)
