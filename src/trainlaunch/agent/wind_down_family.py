"""Ends an entry point and the ranks that it has started, each once and with the whole grace."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

import psutil

from trainlaunch.agent.wind_down import WindDown
from trainlaunch.background import any_of
from trainlaunch.diagnose.cause import Cause
from trainlaunch.inrank.probe import HOLD, RESUME
from trainlaunch.monitor import route
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.rank import Descendant, Rank
from trainlaunch.process import signals
from trainlaunch.process.signals import Targets
from trainlaunch.process.writing import is_saving

_LOOK_INTERVAL = 0.1
_SURVEY_INTERVAL = 1.0
_BENEFIT_OF_DOUBT = 10.0
_LAUNCHER_PATIENCE = 0.5


class FamilyWindDown:
    def __init__(
        self,
        family: Family,
        wind_down: WindDown,
        cause: Cause | None,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        """Without a `cause`, it is for a stop."""
        self._family = family
        self._entry = family.entry
        self._wind_down = wind_down
        self._cause = cause
        self._spawn = spawn
        # The ranks that we have begun to end, and the parents that wait for them.
        self._ranks = family.entry.winding_down
        self._route = Targets()
        self._programs: list[list[str]] = []

    async def run(self) -> None:
        family, entry = self._family, self._entry
        await any_of(entry.process.started, entry.ended)
        await route.survey(family)
        self._take(route.stop_targets(family))
        self._spawn(self._end_entry())
        surveyed = time.monotonic()
        while not entry.ended.is_set():
            family.changed.clear()
            if self._route.parents and not self._is_awaiting():
                self._release_parents()
            is_due = time.monotonic() > surveyed + _SURVEY_INTERVAL or not entry.running
            if is_due and any(map(self._is_left_out, family.nested)):
                await self._end_latecomers()
                surveyed = time.monotonic()
            await any_of(family.changed, timeout=_LOOK_INTERVAL)

    def _take(self, targets: Targets) -> None:
        self._route, self._programs = targets, list(map(route.program, targets.direct))
        self._tell_parents(HOLD)
        self._end_ranks(targets.direct)

    def _take_anew(self, targets: Targets) -> None:
        self._take(targets)
        self._signal(self._rest().direct)

    def _signal(self, processes: Sequence[psutil.Process]) -> None:
        new = [process for process in processes if process not in self._entry.signalled]
        self._entry.signalled += new
        signals.send(new, signal.SIGTERM)

    def _end_ranks(self, targets: Sequence[psutil.Process]) -> None:
        # In a hang, a rank that would pass the signal on may be blocked, and never run its handler.
        hung = self._cause and self._cause.hung
        for rank in filter(self._is_left_out, self._family.nested):
            if rank.probe.process in targets or (hung and self._has_rank_above(rank)):
                self._ranks.append(rank)
                if rank.probe.process in self._entry.signalled:  # Before it was a rank.
                    rank.got_signal.set()
                else:
                    self._spawn(self._end_rank(rank))

    async def _end_rank(self, rank: Descendant) -> None:
        self._entry.signalled.append(rank.probe.process)
        await self._wind_down.terminate(
            rank, lambda: Targets([rank.probe.process]), failure=bool(self._cause)
        )

    async def _end_entry(self) -> None:
        """Signal what is not a nested rank: the entry point itself, or its shells."""
        entry, rest = self._entry, self._rest()
        listens = any(signals.handles(process, signal.SIGTERM) for process in rest.direct)
        # A shell that died earlier than its ranks would take their output along.
        while not (listens or self._family.entry_is_rank) and any(map(_is_held, self._ranks)):
            held = next(filter(_is_held, self._ranks))
            await any_of(held.got_signal, held.process.exited)
        if (self._route.parents or self._ranks) and entry.running and not rest.direct:
            entry.got_signal.set()
        else:
            await self._wind_down.terminate(entry, self._rest, failure=bool(self._cause))

    def _rest(self) -> Targets:
        if self._route.parents or self._ranks:
            targets = self._route
        else:  # A shell may have gone on to another program while we waited.
            targets = route.stop_targets(self._family)
        own = [rank.probe.process for rank in self._ranks]
        return replace(targets, direct=[p for p in targets.direct if p not in own])

    def _is_awaiting(self) -> bool:
        rest = [p for p in self._rest().direct if not signals.is_shell(p)]
        below = [p for p in rest if p != self._entry.process.handle]
        return any(not r.ended.is_set() for r in self._ranks) or any(map(signals.is_alive, below))

    def _release_parents(self) -> None:
        """A launcher would start its ranks again, or wait for hosts whose ranks have failed."""
        if self._cause or not self._route.saves or any(rank.status for rank in self._ranks):
            alive = list(filter(signals.is_alive, self._route.launchers))
            self._entry.launcher_was_signalled |= bool(alive)
            # Most leave by themselves, and then have no signal to complain of.
            asyncio.get_running_loop().call_later(
                _LAUNCHER_PATIENCE, signals.send, alive, signal.SIGTERM
            )
        self._tell_parents(RESUME)
        if not (self._ranks or self._route.launchers):
            self._spawn(self._end_spared(self._route.parents, self._programs))
        self._route = replace(self._route, parents=[], launchers=[])

    def _tell_parents(self, order: bytes) -> None:
        for probe in filter(None, (self._family.probe_of(p.pid) for p in self._route.parents)):
            probe.order(order)

    async def _end_latecomers(self) -> None:
        """Ranks that a loop has started since, and those that have outlived the entry point."""
        family, entry = self._family, self._entry
        if not entry.running:
            # After a stop, one that had the signal to itself has answered for them.
            if self._cause or entry.process.handle not in entry.signalled:
                self._end_ranks([rank.probe.process for rank in family.nested])
            return
        await route.survey(family)
        targets = route.stop_targets(family)
        late = [rank.probe.process for rank in family.nested if self._is_left_out(rank)]
        # After a clean stop, the next line of a shell may run, even if it starts ranks.
        is_retry = self._cause or any(rank.status for rank in self._ranks)
        if any(process in targets.direct for process in late) and (is_retry or targets.saves):
            self._take_anew(targets)

    async def _end_spared(self, parents: list[psutil.Process], programs: list[list[str]]) -> None:
        """Their child was no rank, so they may be clearing up after it, or may go on to train."""
        deadline = time.monotonic() + min(_BENEFIT_OF_DOUBT, self._wind_down.grace / 2)
        while parents := list(filter(signals.is_alive, parents)):
            below = signals.descendants(parents[-1])
            # Until its exec, a child has its parent's command.
            known = [program for program in programs if program != route.program(parents[-1])]
            if again := [process for process in below if route.program(process) in known]:
                self._signal([*parents, *again])  # The next trial of a sweep.
                return
            awaited = route.awaited_children(parents[-1], None)
            uploads = awaited and not any(map(signals.is_python, below))
            if time.monotonic() > deadline and not (uploads or any(map(is_saving, parents))):
                await route.survey(self._family)
                self._take_anew(route.stop_targets(self._family))
                return
            await any_of(self._entry.process.exited, timeout=_LOOK_INTERVAL)
            if not self._entry.running:
                return

    def _is_left_out(self, rank: Descendant) -> bool:
        return rank.running and rank not in self._ranks

    def _has_rank_above(self, rank: Descendant) -> bool:
        above = filter(None, map(self._family.probe_of, rank.probe.ancestors))
        return any(probe.claim for probe in above)


def _is_held(rank: Rank) -> bool:
    return rank.running and not rank.terminated
