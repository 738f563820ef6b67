"""Watches this host's ranks for progress, and says where they stand when asked."""

import asyncio
import logging
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

from trainlaunch.background import in_background
from trainlaunch.diagnose.activity import Activity, Pulse, Sample, Stall, Work
from trainlaunch.diagnose.evidence import RankState, Snapshot, aborted_state, rank_state
from trainlaunch.diagnose.last_words import dying_words, python_dump
from trainlaunch.diagnose.stillness import Stillness
from trainlaunch.diagnose.tracebacks import Frame, dumped_stack, place, user_frames
from trainlaunch.diagnose.work import has_advanced, judge_activity, judge_devices
from trainlaunch.hardware.load import Gauge, Load
from trainlaunch.inrank.probe import HISTORY, HISTORY_WITH_LINES
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import Limits
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.meters import Meters
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.monitor.rank import Rank
from trainlaunch.monitor.sampling import ANSWER_TIMEOUT, awaited_child, take_samples
from trainlaunch.process import signals
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

_SNAPSHOT_TIMEOUT = 1.0
_MOST_WORKERS = 4
_LOADER, _POOLS = "torch/utils/data/", ("/multiprocessing/", "/concurrent/futures/")
# Seconds between looks, at most: where a job may be ended, and elsewhere.
_CLOSE_LOOKS, _RARE_LOOKS = 1.5, 10.0


class Watch:
    """Of one launch."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        families: Sequence[Family],
        meters: Meters | None,
        redact: Redactor,
    ) -> None:
        self.stillness = Stillness(time.monotonic())
        self._job = job
        self._plan = plan
        self._families = families
        self._meters = meters
        self._redact = redact
        self._gauge = Gauge(job.machine, job.environ)
        self._pulses: dict[Rank, Pulse] = {}
        self._samples: dict[Rank, Sample] = {}
        # The ranks that did nothing of their own at the last look.
        self._still: list[Rank] = []
        # When we last saw a step end, and a collective complete.
        self._stepped = 0.0
        self._completed = -float("inf")

    @property
    def ranks(self) -> list[Rank]:
        return [rank for family in self._families for rank in family.ranks]

    @property
    def interval(self) -> float:
        limits = self._limits
        usual = _CLOSE_LOOKS if limits.end else min(limits.explain / 10, _RARE_LOOKS)
        usual = min(usual, limits.explain / 4, self._job.settings.host_timeout / 4)
        until_due = self.stillness.due(limits) - time.monotonic()
        return until_due if usual / 2 < until_due < usual * 1.5 else usual

    @property
    def recoveries(self) -> list[asyncio.Event]:
        """What is set by the step that ends a stall."""
        level = self.stillness.level
        # The last inquiry wakes a stopped rank, and its steps must not undo the verdict.
        is_ending = level == Stall.STUCK and self._job.settings.hang_timeout
        return [self._meters.resumed] if self._meters and level and not is_ending else []

    async def update(self) -> bool:
        """Say whether the level has changed."""
        stillness, meters = self.stillness, self._meters
        is_moving = await self._take_pulses() or len(self._families) < self._plan.local_ranks
        if meters:
            meters.resumed.clear()
        if meters and meters.cadence.latest > self._stepped:
            self._stepped, self._samples = meters.cadence.latest, {}
            stillness.note(self._stepped, Work.HEADWAY)
        elif is_moving:
            self._samples = {}
            stillness.note(time.monotonic(), Work.HEADWAY)
        else:
            await self._note_activity()
        return stillness.judge(time.monotonic(), self._limits)

    def still_trains(self) -> bool:
        return time.monotonic() - self._completed < self._job.settings.host_timeout

    async def states(self, *, with_lines: bool) -> tuple[RankState, ...]:
        states = (self._state(f, r, with_lines) for f in self._families for r in f.ranks)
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
        # With nobody to count steps, their lack says nothing.
        return replace(self._job.settings.limits(None), headway=float("inf"))

    async def _take_pulses(self) -> bool:
        """Say whether a collective has finished or a batch has come."""
        running = [rank for rank in self.ranks if rank.running]
        probes = [probe for rank in running for probe in rank.live_probes]
        await asyncio.gather(*(probe.take_pulse(ANSWER_TIMEOUT) for probe in probes))
        before = self._pulses
        self._pulses = {rank: probe.pulse for rank in running if (probe := rank.main_probe)}
        pairs = [(before.get(rank, Pulse()), pulse) for rank, pulse in self._pulses.items()]
        if any(now.completed > was.completed for was, now in pairs):
            self._completed = time.monotonic()
        return any(has_advanced(*pair) for pair in pairs)

    async def _note_activity(self) -> None:
        activities = (await self._judge_ranks()).values()
        work = max((activity.work for activity in activities), default=Work.NONE)
        if activities and work < Work.BUSY:
            waiters = sum(sample.waits_in_nccl for sample in self._samples.values())
            work = max(work, judge_devices(await self._read_devices(), waiters))
        background = max((activity.background for activity in activities), default=0.0)
        self.stillness.note(time.monotonic(), work, background)

    async def _read_devices(self) -> list[Load] | None:
        loads = await in_background(self._gauge.read)
        for gpu, state in self._gauge.lost.items():
            _warn_once(f"GPU {gpu} on {self._job.host} is broken: its driver says {state}.")
        if loads is None and self._job.settings.hang_timeout:
            _warn_once("The devices' load cannot be read. While that lasts, no hang is ended.")
        return loads

    async def _judge_ranks(self) -> dict[Rank, Activity]:
        job, before, port = self._job, self._samples, self._plan.env.get("MASTER_PORT")
        self._samples = await take_samples(
            self._families,
            # It changes Python's sockets for a while, which only a job's life is worth.
            self._still if job.settings.hang_timeout else (),
            port.value if port else "",
            has_gpu=bool(job.machine.gpus),
        )
        activities = {
            rank: judge_activity(before[rank], sample) if rank in before else Activity(Work.BUSY)
            for rank, sample in self._samples.items()
        }
        self._still = [rank for rank, activity in activities.items() if not activity.work]
        return activities

    async def _state(self, family: Family, rank: Rank, with_lines: bool) -> RankState:
        code = self._plan.code_folder
        agent = next((claim for claim in family.claims if claim.of_agent), None)
        base = RankState(rank.number, self._job.host, "unknown", claim=rank.claim or agent)
        probe, snapshot, crash = rank.main_probe, Snapshot(), None
        if probe and rank.running and not rank.crashed.is_set():
            base, snapshot = await _question(base, probe, code, with_lines)
            # A script that only waits for another says less than that one.
            while not probe.claim and (child := awaited_child(family, probe)):
                probe = child
                base, snapshot = await _question(base, probe, code, with_lines)
        # It may have ended while it was being asked.
        if rank.crashed.is_set() or (not rank.running and rank.exit_code):
            base = replace(base, state="failed")
            if probe and probe.crash:
                snapshot, crash = probe.crash_snapshot, probe.crash
            elif rank.exit_code == 128 + signal.SIGABRT:
                return self._aborted_state(rank, base, code)
        elif not rank.running:
            base, snapshot = replace(base, state="exited"), Snapshot()
        return rank_state(base, snapshot, crash, code, self._redact)

    def _aborted_state(self, rank: Rank, base: RankState, code: str) -> RankState:
        _, stderr = rank.output()
        # The main thread's. The one that aborts is the transport's own.
        stack = dumped_stack(rank.fault or python_dump(stderr), thread=None)
        state = rank_state(base, Snapshot(stack), None, code, self._redact)
        return aborted_state(state, dying_words(stderr))


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _has_work(worker: Sequence[Frame]) -> bool:
    """A fork's stack begins with that of its parent, up to where it was started."""
    own = list(takewhile(lambda frame: frame.function != "_bootstrap", reversed(worker)))
    return any(frame.function == "fetch" for frame in own) or bool(user_frames(own))


async def _question(
    base: RankState, probe: ProbeLink, code: str, with_lines: bool
) -> tuple[RankState, Snapshot]:
    tree = signals.family(probe.process)
    stopped = any(map(signals.is_stopped, tree[:1]))
    if stopped and with_lines:  # It is about to be ended anyway.
        signals.send(tree[:1], signal.SIGCONT)
    state, snapshot = "stopped" if stopped else "running", Snapshot()
    if await probe.ask(HISTORY_WITH_LINES if with_lines else HISTORY, _SNAPSHOT_TIMEOUT):
        snapshot = probe.snapshot
    elif tree and not stopped:
        state, snapshot = "holds the GIL", Snapshot(await probe.stack_by_signal(tree[0]))
    workers: dict[str, None] = {}
    if probe.insight.strands and probe.insight.strands[0].stack == snapshot.stack:
        helpers = (strand.stack for strand in probe.insight.strands[1:])
        workers = {place(stack, code): None for stack in helpers if user_frames(stack)}
    # The signal may cut a native sleep short, so a pool is asked only when it is about to be ended.
    pools = (_LOADER, *_POOLS) if with_lines else (_LOADER,)
    if any(pool in frame.file for pool in pools for frame in snapshot.stack):
        for worker in tree[1 : 1 + _MOST_WORKERS]:
            stack = await probe.stack_by_signal(worker)
            if _has_work(stack):
                workers[place(stack, code)] = None
    return replace(base, state=state, workers=tuple(workers)), snapshot
