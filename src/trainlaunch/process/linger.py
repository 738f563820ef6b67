"""Waits for the background children that the ranks leave behind, and then kills the rest.

We wait while a child holds a rank's stdout or stderr, or while the children are busy. The wait
lasts up to `linger`, and after a failure or a stop no longer than `stop_grace`. After a success,
`trainlaunch torchrun` leaves the other children running, as torchrun does.
"""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Sequence

import psutil

from trainlaunch.background import all_of
from trainlaunch.hardware.load import LoadReader
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import MASKED
from trainlaunch.process import signals
from trainlaunch.process.busy import RateSampler, open_for_writing
from trainlaunch.process.keepers import Process
from trainlaunch.process.signals import KillLog, Stopping

log = logging.getLogger("trainlaunch")

# Python's own helpers outlive a script by a moment, so a shorter wait than this is not logged.
_QUIET = 0.5
_INTERVAL = 0.05
# Children that are not busy for this many seconds are taken for servers or monitors. The span is
# shorter if they will be left running, because then a mistake costs nothing.
_SPAN, _SPAN_IF_LEFT_RUNNING = 5.0, 2.0


class Linger:
    """The wait for the children of one launch's ranks on this host."""

    def __init__(
        self,
        job: Job,
        ranks: Sequence[Process],
        stopping: Stopping,
        kills: KillLog,
        *,
        failed: bool,
    ) -> None:
        self._job = job
        self._stopping = stopping
        self._ranks = ranks
        self._failed = failed
        self._relays = [relay for rank in ranks for relay in rank.relays]
        self._kills = kills
        self._start = time.monotonic()
        self._is_idle = False

    async def run(self) -> list[psutil.Process]:
        """Wait, and then kill what is left. Return the children that are to outlive the job."""
        self._kill_loader_workers()
        load_reader = LoadReader(self._job.machine, self._job.environ)
        sampling = asyncio.create_task(self._keep_sampling(load_reader))
        try:
            ran_out = await self._wait()
        finally:
            sampling.cancel()
            load_reader.close()
        children = self._children()
        spared = [c for c in children if self._leaves_running and not self._holds_output(c)]
        if spared:
            log.info("Left running, as by torchrun: %s", self._names(spared), extra=MASKED)
        self._kill([child for child in children if child not in spared], ran_out=ran_out)
        return spared

    @property
    def _is_cut_short(self) -> bool:
        """Whether a failure or a stop has ended the launch."""
        return self._failed or self._stopping.begun.is_set()

    @property
    def _leaves_running(self) -> bool:
        """Whether idle children may outlive the job. As PID 1, our exit would kill them anyway."""
        return (
            self._job.exit_rules.leaves_idle_children
            and not self._is_cut_short
            and os.getpid() != 1
        )

    async def _wait(self) -> bool:
        """Wait until no child is worth waiting for. Return True if the time ran out first."""
        drained = [relay.drained for relay in self._relays]
        announced = False
        while (waited := time.monotonic() - self._start) < self._limit():
            all_closed = await all_of(*drained, timeout=_INTERVAL)
            # One listing can miss a child that is just detaching itself, so we list twice.
            if not (children := self._children() or self._children()):
                return False
            if self._is_idle and not any(map(self._holds_output, children)):
                return False
            if waited > _QUIET and not announced:
                announced = True
                text = "Waiting up to %.3g s (%s) for background processes: %s"
                log.info(text, self._limit(), self._setting(), self._names(children), extra=MASKED)
            await asyncio.sleep(_INTERVAL if all_closed else 0)
        return True

    async def _keep_sampling(self, load_reader: LoadReader) -> None:
        sampler = RateSampler((rank.keeper.pid for rank in self._ranks), load_reader)
        await asyncio.sleep(_INTERVAL)  # Most jobs leave no child, and need no sample.
        while True:
            rates = await sampler.sample()
            self._is_idle = bool(rates and not rates.is_busy)
            await asyncio.sleep(_SPAN_IF_LEFT_RUNNING if self._leaves_running else _SPAN)

    def _limit(self) -> float:
        """How many seconds the wait may last, counted from its start."""
        settings, stopping = self._job.settings, self._stopping
        limits = [0 if stopping.hurry.is_set() else settings.linger]
        limits += [settings.stop_grace] if self._failed else []
        return min(*limits, stopping.deadline - self._start)

    def _setting(self) -> str:
        """The name of the setting that limits the wait."""
        return "linger" if self._limit() == self._job.settings.linger else "stop_grace"

    def _children(self) -> list[psutil.Process]:
        # After a success, a program that waits in MPI_Finalize may have more to do afterwards.
        return [
            child
            for rank in self._ranks
            for child in signals.descendants(rank.keeper)
            if signals.is_alive(child) and not (self._is_cut_short and child in rank.finalizing)
        ]

    def _holds_output(self, child: psutil.Process) -> bool:
        # The pool of a rank that was cut short holds our output too, but would wait for work for
        # ever.
        if self._is_cut_short and signals.is_python_worker(child):
            return False
        # The shell in `sh -c "monitor > log"` still holds our output, so only its program counts.
        if signals.is_shell(child) and signals.descendants(child):
            return False
        return signals.holds_pipe(child, {relay.inode for relay in self._relays})

    def _names(self, children: list[psutil.Process]) -> str:
        return ", ".join(map(self._kills.name, children))

    def _kill_loader_workers(self) -> None:
        """Data-loader workers are of no use without their rank, and take 5 s to notice its end."""
        if workers := list(filter(signals.is_loader_worker, self._children())):
            signals.send(workers, signal.SIGKILL)

    def _kill(self, children: list[psutil.Process], *, ran_out: bool) -> None:
        why = f"it was still running after {self._setting()}" if ran_out else "it was idle"
        # A rank in MPI_Finalize has already been counted as ended, and is not a background child.
        finalizing = [process for rank in self._ranks for process in rank.finalizing]
        children = [child for child in children if child not in finalizing]
        routine = self._is_cut_short and not ran_out
        for child in children:
            self._kills.note(
                self._kills.name(child), why, open_for_writing([child]), routine=routine
            )
        signals.send(children, signal.SIGKILL)
