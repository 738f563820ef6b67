"""Watches this host's ranks for progress, and says where they stand when asked."""

import asyncio
import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.background import in_background
from trainlaunch.diagnose.activity import Pulse, Sample, Stall, judge_activity
from trainlaunch.diagnose.evidence import RankState, Snapshot, aborted_state, rank_state
from trainlaunch.diagnose.last_words import dying_words, python_dump
from trainlaunch.diagnose.tracebacks import dumped_stack, place
from trainlaunch.hardware.activity import Census, busy_gpus
from trainlaunch.inrank.probe import HISTORY, HISTORY_WITH_LINES
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.monitor.rank import Rank
from trainlaunch.monitor.route import awaited_children
from trainlaunch.process import signals
from trainlaunch.runners.plan import Plan

_PULSE_TIMEOUT = 0.25
_SNAPSHOT_TIMEOUT = 1.0
_MOST_WORKERS = 4


class Watch:
    """Samples the ranks of one launch."""

    def __init__(self, job: Job, plan: Plan, families: Sequence[Family], redact: Redactor) -> None:
        # How stalled this host was at the last update.
        self.level = Stall.MOVING
        self._job = job
        self._settings = job.settings
        self._plan = plan
        self._families = families
        self._redact = redact
        self._samples: dict[Rank, Sample] = {}
        # When we last saw a rank move, one that may have, and a collective complete.
        self._moved = self._maybe_moved = time.monotonic()
        self._completed = -float("inf")

    @property
    def ranks(self) -> list[Rank]:
        return [rank for family in self._families for rank in family.ranks]

    @property
    def interval(self) -> float:
        settings = self._settings
        longest = 1.5 if settings.hang_timeout else 10
        return min(settings.patience / 4, settings.host_timeout / 4, longest)

    async def update(self) -> bool:
        """Say whether the level has changed."""
        before, self.level = self.level, await self._measure_level()
        return self.level != before

    def still_trains(self) -> bool:
        return time.monotonic() - self._completed < self._settings.host_timeout

    async def states(self, *, with_lines: bool) -> tuple[RankState, ...]:
        states = (self._state(f, r, with_lines) for f in self._families for r in f.ranks)
        return tuple(await asyncio.gather(*states))

    async def _measure_level(self) -> Stall:
        stalls = await self.look()
        now = time.monotonic()
        least = min(stalls.values(), default=Stall.STUCK)
        if len(self._families) < self._plan.local_ranks:
            least = Stall.MOVING
        elif stalls and least != Stall.MOVING:
            least = min(least, await self._devices())
        if least == Stall.MOVING:
            self._moved = now
        if least != Stall.STUCK:
            self._maybe_moved = now
        if now - self._maybe_moved >= self._settings.patience:
            return Stall.STUCK
        # One odd sample on the way to a verdict is not worth a warning.
        unsure = least == Stall.UNSURE and now - self._moved >= self._settings.patience
        return Stall.UNSURE if unsure or (self.level and least) else Stall.MOVING

    async def look(self) -> dict[Rank, Stall]:
        running = [rank for rank in self.ranks if rank.running]
        probes = [probe for rank in running for probe in rank.live_probes]
        await asyncio.gather(*(probe.take_pulse(_PULSE_TIMEOUT) for probe in probes))
        # NCCL polls the store on its port all the time.
        ports = (claim.address.rpartition(":")[2] for f in self._families for claim in f.claims)
        own_port = self._plan.env["MASTER_PORT"].value
        census = Census({int(port) for port in (own_port, *ports) if port.isdecimal()})
        stalls = {}
        for rank, pids in (item for f in self._families for item in _shares(f, census).items()):
            probe = rank.main_probe
            pulse, main = (probe.pulse, probe.process.pid) if probe else (Pulse(), rank.process.pid)
            sample = Sample(time.monotonic(), census.usage(pids, main), pulse)
            before = self._samples.get(rank)
            stalls[rank] = judge_activity(before, sample) if before else Stall.MOVING
            if pulse.completed > (before.pulse.completed if before else 0):
                self._completed = sample.time
            self._samples[rank] = sample
        return stalls

    async def _devices(self) -> Stall:
        job = self._job
        if job.machine.neuron_cores:
            return Stall.UNSURE
        if not job.machine.gpus:
            return Stall.STUCK
        busy = await in_background(lambda: busy_gpus(job.environ))
        if busy is None:
            return Stall.UNSURE
        # A rank that waits in NCCL keeps its own GPU busy.
        waiting = sum(s.pulse.pending == "nccl" for r, s in self._samples.items() if r.running)
        return Stall.MOVING if busy > waiting else Stall.STUCK

    async def _state(self, family: Family, rank: Rank, with_lines: bool) -> RankState:
        code = str(self._plan.cwd.resolve())
        agent = next((claim for claim in family.claims if claim.of_agent), None)
        base = RankState(rank.number, self._job.host, "unknown", claim=rank.claim or agent)
        probe, snapshot, crash = rank.main_probe, Snapshot(), None
        if probe and rank.running and not rank.crashed.is_set():
            base, snapshot = await _question(base, probe, code, with_lines)
            # A script that only waits for another says less than that one.
            while not probe.claim and (child := _awaited_child(family, probe)):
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


def _shares(family: Family, census: Census) -> dict[Rank, set[int]]:
    """Each running rank's processes. What belongs to none counts for the first, as it may wait."""
    ranks = [rank for rank in family.ranks if rank.running]
    # A launcher keeps polling its store.
    left = set(census.below(family.entry.process.keeper.pid))
    left -= {probe.process.pid for probe in family.launchers}
    shares = {}
    for rank in reversed(ranks[1:]):  # Children come after their parents.
        shares[rank] = left & {rank.process.pid, *census.below(rank.process.pid)}
        left -= shares[rank]
    return dict.fromkeys(ranks[:1], left) | shares


def _awaited_child(family: Family, parent: ProbeLink) -> ProbeLink | None:
    children = {child.pid for child in awaited_children(parent.process, parent)}
    live = (p for p in reversed(family.probes) if p.listens and not p.closed.is_set())
    below = [probe for probe in live if children.intersection(probe.line)]
    return min(below, key=lambda probe: len(probe.ancestors), default=None)


async def _question(
    base: RankState, probe: ProbeLink, code: str, with_lines: bool
) -> tuple[RankState, Snapshot]:
    family = signals.family(probe.process)
    stopped = any(map(signals.is_stopped, family[:1]))
    if stopped and with_lines:  # It is about to be ended anyway.
        signals.send(family[:1], signal.SIGCONT)
    state, snapshot = "stopped" if stopped else "running", Snapshot()
    if await probe.ask(HISTORY_WITH_LINES if with_lines else HISTORY, _SNAPSHOT_TIMEOUT):
        snapshot = probe.snapshot
    elif family and not stopped:
        state, snapshot = "holds the GIL", Snapshot(await probe.stack_by_signal(family[0]))
    workers: dict[str, None] = {}
    if any("torch/utils/data/" in frame.file for frame in snapshot.stack):
        for worker in family[1 : 1 + _MOST_WORKERS]:
            stack = await probe.stack_by_signal(worker)
            if any(frame.function == "fetch" for frame in stack):  # Else it waits for work.
                workers[place(stack, code)] = None
    return replace(base, state=state, workers=tuple(workers)), snapshot
