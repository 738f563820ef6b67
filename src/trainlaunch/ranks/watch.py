"""Watches this host's ranks for progress, and says where they stand when asked."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from trainlaunch.background import in_background
from trainlaunch.diagnose.evidence import Counters, RankState
from trainlaunch.diagnose.stall import Stall, StallTimer
from trainlaunch.hardware.load import Gauge
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import Limits
from trainlaunch.ranks.activity import Activity
from trainlaunch.ranks.meters import Meters
from trainlaunch.ranks.probes import ProbeLink
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Rank
from trainlaunch.ranks.states import Questioning
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

_ANSWER_TIMEOUT = 0.25
# Seconds between looks, at most: where a job may be ended, and elsewhere.
_CLOSE_LOOKS, _RARE_LOOKS = 1.5, 10.0
# Whether a rank is busy is judged over this many seconds, at most.
_LONGEST_SPAN = 30.0


class Watch:
    """Of one launch."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        trees: Sequence[ProcessTree],
        meters: Meters | None,
        redact: Redactor,
    ) -> None:
        self.timer = StallTimer(time.monotonic())
        self._job = job
        self._plan = plan
        self._trees = trees
        self._meters = meters
        self._redact = redact
        self._gauge = Gauge(job.machine, job.environ)
        self._activity = Activity(trees)
        self._pulses: dict[ProbeLink, Counters] = {}
        # When we last saw a step end, and a collective complete.
        self._stepped = 0.0
        self._completed = -math.inf
        self._logged = 0

    @property
    def ranks(self) -> list[Rank]:
        return [rank for tree in self._trees for rank in tree.ranks]

    @property
    def interval(self) -> float:
        limits = self._limits
        usual = _CLOSE_LOOKS if limits.end else min(limits.explain / 10, _RARE_LOOKS)
        usual = min(usual, limits.explain / 4, self._job.settings.host_timeout / 4)
        until_due = self.timer.due(limits) - time.monotonic()
        return until_due if usual / 2 < until_due < usual * 1.5 else usual

    @property
    def recoveries(self) -> list[asyncio.Event]:
        """What is set by the step that ends a stall."""
        # The last inquiry wakes a stopped rank, and its steps must not undo the verdict.
        is_ending = self.timer.level == Stall.STUCK and self._job.settings.hang_timeout
        is_stalled = self.timer.has_stalled and not is_ending
        return [self._meters.resumed] if self._meters and is_stalled else []

    async def update(self) -> bool:
        """Say whether there is news of a stall."""
        timer, meters = self.timer, self._meters
        has_moved = await self._read_counters() or len(self._trees) < self._plan.local_ranks
        stepped, self._stepped = self._stepped, meters.cadence.latest if meters else 0.0
        if meters:
            meters.resumed.clear()
        if has_moved or self._stepped > stepped:
            timer.note_progress(time.monotonic() if has_moved else self._stepped)
            self._activity = Activity(self._trees)
        elif await self._is_busy():
            timer.note_busy(time.monotonic())
        return timer.judge(time.monotonic(), self._limits)

    def still_trains(self) -> bool:
        return time.monotonic() - self._completed < self._job.settings.host_timeout

    async def states(self, *, is_final: bool) -> tuple[RankState, ...]:
        """`is_final` says that the ranks are about to be ended."""
        asking = Questioning(self._job.host, self._plan.code_folder, self._redact, is_final)
        states = (asking.state_of(f, rank) for f in self._trees for rank in f.ranks)
        return tuple(await asyncio.gather(*states))

    async def lost_gpus(self) -> dict[int, str]:
        await in_background(self._gauge.read)
        return self._gauge.lost

    def close(self) -> None:
        self._gauge.close()

    @property
    def _limits(self) -> Limits:
        if self._meters:
            return self._job.settings.limits(self._meters.cadence.longest_gap)
        # With nobody to count steps, their lack says nothing of a busy rank.
        return replace(self._job.settings.limits(None), explain_busy=math.inf)

    async def _read_counters(self) -> bool:
        """Say whether a collective has finished or a batch has come."""
        probes = [it for tree in self._trees for it in tree.probes if not it.closed.is_set()]
        await asyncio.gather(*(probe.read_counters(_ANSWER_TIMEOUT) for probe in probes))
        before, self._pulses = self._pulses, {probe: probe.pulse for probe in probes}
        pairs = [(before.get(probe, Counters()), pulse) for probe, pulse in self._pulses.items()]
        if has_completed := any(now.completed > was.completed for was, now in pairs):
            self._completed = time.monotonic()
        return has_completed or any(now.batches > was.batches for was, now in pairs)

    async def _is_busy(self) -> bool:
        # Where we cannot count steps, a rank's output may be all that shows of them.
        unseen = (rank for rank in self.ranks if not (self._meters and rank.probes))
        logged, self._logged = (
            self._logged,
            sum(r.total for it in unseen for r in it.process.relays),
        )
        span = min(self._limits.explain / 2, _LONGEST_SPAN)
        if await self._activity.is_busy(span) or self._logged > logged:
            return True
        if not any(rank.running for rank in self.ranks):
            return False
        loads = await in_background(self._gauge.read)
        for gpu, state in self._gauge.lost.items():
            _warn_once(f"GPU {gpu} on {self._job.host} is broken: its driver says {state}.")
        if loads is None and self._job.settings.hang_timeout:
            _warn_once("The devices' load cannot be read. While that lasts, no hang is ended.")
        return loads is None or self._activity.uses_a_device(loads)


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
