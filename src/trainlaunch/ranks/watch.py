"""Watches this host's ranks for a hang, and collects the evidence that explains one.

A job hangs when it makes no progress and no rank is busy. Progress is a step, a batch or a finished
collective. `Watch` checks for it every few seconds. When there is none, `Activity` tells whether a
rank is busy, and the `StallTimer` compares both with the limits. Once the leader asks,
`StateReader` finds out where each rank stands, and `diagnose` finds the rank at fault from that.
"""

import asyncio
import math
import re
import signal
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile

from trainlaunch.background import in_background
from trainlaunch.diagnose.evidence import Counters, RankState, Snapshot, aborted_state, rank_state
from trainlaunch.diagnose.native import dying_words, python_dump
from trainlaunch.diagnose.stall import Stall, StallTimer
from trainlaunch.diagnose.tracebacks import (
    Frame,
    dumped_stack,
    place,
    user_frames,
)
from trainlaunch.hardware.counters import ProcessTable, Traffic, Usage, growth, read_traffic
from trainlaunch.hardware.load import Load, LoadReader
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import Limits
from trainlaunch.metrics.samples import fetching
from trainlaunch.probe.link import HISTORY, HISTORY_WITH_LINES, STACK, WORKER
from trainlaunch.process import signals
from trainlaunch.process.busy import Rates, busiest_thread, rates_between
from trainlaunch.ranks.meters import Meters
from trainlaunch.ranks.probes import ANSWER_TIMEOUT, ProbeLink, is_in_a_collective, warn_once
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Rank
from trainlaunch.runners.plan import Plan

_COUNTERS_TIMEOUT = 0.25
# The most seconds between two checks, for a job that a hang would end and for any other job.
_CLOSE_INTERVAL, _RARE_INTERVAL = 1.5, 10.0
# Whether a rank is busy is judged by a mean over at most this many seconds.
_LONGEST_SPAN = 30.0
# A rank's state gives the lines of at most this many of its workers and threads.
_MOST_WORKERS = 4
# These native calls wait for a child. They have no frame, so only the script's line shows them.
_RUNS_A_CHILD = re.compile(r"\b(system|waitpid|popen)\(")
_LOADER, _POOLS = "torch/utils/data/", ("/multiprocessing/", "/concurrent/futures/")


class Watch:
    """Watches the ranks of one launch."""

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
        self._load_reader = LoadReader(job.machine, job.environ)
        self._activity = Activity(trees)
        self._counters: dict[ProbeLink, Counters] = {}
        # When the latest step ended, and when we last saw that a collective had finished.
        self._stepped = 0.0
        self._completed = -math.inf
        # The bytes of output so far from the ranks whose steps we cannot count.
        self._logged = 0

    @property
    def ranks(self) -> list[Rank]:
        return [rank for tree in self._trees for rank in tree.ranks]

    @property
    def interval(self) -> float:
        """The seconds until the next `update`, adjusted so that one falls on the next limit."""
        limits = self._limits
        usual = _CLOSE_INTERVAL if limits.end else min(limits.explain / 10, _RARE_INTERVAL)
        usual = min(usual, limits.explain / 4, self._job.settings.host_timeout / 4)
        until_due = self.timer.due(limits) - time.monotonic()
        return until_due if usual / 2 < until_due < usual * 1.5 else usual

    @property
    def recoveries(self) -> list[asyncio.Event]:
        """During a stall, give the event that the next step sets to wake the watch."""
        # Before a hang is ended, a stopped rank is continued to get its stack. The steps that it
        # then makes must not count as a recovery.
        is_ending = self.timer.level == Stall.STUCK and self._job.settings.hang_timeout
        is_stalled = self.timer.has_stalled and not is_ending
        return [self._meters.resumed] if self._meters and is_stalled else []

    async def update(self) -> bool:
        """Check for progress, and return whether the stall's level has changed."""
        timer, meters = self.timer, self._meters
        # The timer does not run while the launcher is still starting ranks.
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
        """Whether a collective has finished within the last `host_timeout`."""
        return time.monotonic() - self._completed < self._job.settings.host_timeout

    async def states(self, *, is_final: bool) -> tuple[RankState, ...]:
        """Where each rank stands. `is_final` says that the ranks are about to be ended."""
        reader = StateReader(self._job.host, self._plan.code_folder, self._redact, is_final)
        states = (reader.state_of(tree, rank) for tree in self._trees for rank in tree.ranks)
        return tuple(await asyncio.gather(*states))

    async def lost_gpus(self) -> dict[int, str]:
        await in_background(self._load_reader.read)
        return self._load_reader.lost

    def close(self) -> None:
        self._load_reader.close()

    @property
    def _limits(self) -> Limits:
        if self._meters:
            return self._job.settings.limits(self._meters.cadence.longest_gap)
        # If steps are not counted, a busy rank may well be making them, so it gets no warning.
        return replace(self._job.settings.limits(None), explain_busy=math.inf)

    async def _read_counters(self) -> bool:
        """Ask the probes, and return whether a collective has finished or a batch has come."""
        probes = [it for tree in self._trees for it in tree.probes if not it.closed.is_set()]
        await asyncio.gather(*(probe.read_counters(_COUNTERS_TIMEOUT) for probe in probes))
        before, self._counters = self._counters, {probe: probe.counters for probe in probes}
        pairs = [
            (before.get(probe, Counters()), counters) for probe, counters in self._counters.items()
        ]
        if has_completed := any(now.completed > was.completed for was, now in pairs):
            self._completed = time.monotonic()
        return has_completed or any(now.batches > was.batches for was, now in pairs)

    async def _is_busy(self) -> bool:
        """Whether any rank is busy. Devices that cannot be read count as busy, to be safe."""
        # If we cannot count a rank's steps, its output may be the only sign of them.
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
        loads = await in_background(self._load_reader.read)
        for gpu, state in self._load_reader.lost.items():
            warn_once(f"GPU {gpu} on {self._job.host} is broken: its driver says {state}.")
        if loads is None and self._job.settings.hang_timeout:
            warn_once("The devices' load cannot be read. While that lasts, no hang is ended.")
        return loads is None or self._activity.uses_a_device(loads)


class Activity:
    """Tells whether any rank is busy. A new one is made after each progress."""

    def __init__(self, trees: Sequence[ProcessTree]) -> None:
        # How many ranks were waiting in a collective at the last sample.
        self.waiters = 0
        self._trees = trees
        self._usages: dict[Rank, Usage] = {}
        self._traffic = Traffic()
        self._positions: dict[Rank, int] = {}
        # For each sample: its time, the seconds since the previous one, and each rank's rates.
        self._samples: deque[tuple[float, float, dict[Rank, Rates]]] = deque()

    async def is_busy(self, span: float) -> bool:
        """Judge by the mean over the last `span` seconds, which evens out a monitor's bursts."""
        ranks = [rank for tree in self._trees for rank in tree.ranks if rank.running]
        waits = {rank: self._waits(rank) for rank in ranks}
        self.waiters = sum(waits.values())
        table, traffic = await in_background(lambda: (ProcessTable(), read_traffic()))
        pids = {
            rank: own
            for tree in self._trees
            for rank, own in _pids_by_rank(tree, table).items()
            if rank in waits
        }
        readers = {it.process.pid for tree in self._trees for it in (*tree.probes, *tree.workers)}
        # This runs in a thread, because a GPU host has a thousand threads to read.
        usages = await in_background(
            lambda: {r: table.usage(own, traffic.sockets, readers) for r, own in pids.items()}
        )
        self._note(usages, traffic, waits)
        while self._samples and self._samples[-1][0] - self._samples[0][0] >= span:
            self._samples.popleft()
        seconds = max(span, sum(length for _, length, _ in self._samples))
        return any(self._mean(rank, seconds).is_busy for rank in usages)

    def uses_a_device(self, loads: Sequence[Load]) -> bool:
        """Whether a device does real work.

        Each rank that waits in NCCL keeps one GPU busy, but without traffic to its memory.
        """
        busy = [load for load in loads if load.busy]
        return len(busy) > self.waiters or any(load.moves_memory for load in busy)

    def _waits(self, rank: Rank) -> bool:
        """Whether the rank is in a collective, and has not moved since the last sample."""
        counters = rank.main_probe.counters if rank.main_probe else Counters()
        before, self._positions[rank] = self._positions.get(rank), counters.position
        return counters.position == before and is_in_a_collective(counters)

    def _note(self, usages: dict[Rank, Usage], traffic: Traffic, waits: dict[Rank, bool]) -> None:
        before, self._usages = self._usages, usages
        earlier, self._traffic = self._traffic, traffic
        # The kernel does not say who used UDP, or a connection that has been closed since. Those
        # bytes count for every rank that is not waiting.
        unowned = max(0, traffic.total - earlier.total - growth(earlier.sockets, traffic.sockets))
        rates, time, seconds = {}, 0.0, 0.0
        for rank in usages.keys() & before.keys():
            time, seconds = usages[rank].time, usages[rank].time - before[rank].time
            own = rates_between(before[rank], usages[rank])
            # While native code holds the GIL, the other threads keep waking up to ask for it. That
            # is not work, so only the busiest thread counts.
            if (probe := rank.main_probe) and probe.is_silent:
                own = Rates(busiest_thread(before[rank], usages[rank]), own.bytes)
            # A waiting rank may spin, so its CPU time does not count. If it moves data, its
            # collective is only slow.
            if waits[rank]:
                rates[rank] = Rates(0.0, own.bytes)
            else:
                rates[rank] = Rates(own.cores, own.bytes + unowned / seconds)
        if rates:
            self._samples.append((time, seconds, rates))

    def _mean(self, rank: Rank, seconds: float) -> Rates:
        parts = [(length / seconds, it[rank]) for _, length, it in self._samples if rank in it]
        cores = sum(share * rates.cores for share, rates in parts)
        return Rates(cores, sum(share * rates.bytes for share, rates in parts))


@dataclass(frozen=True)
class StateReader:
    """Finds out where a rank stands: its stack, its workers' lines and its last collectives."""

    host: str
    code: str
    redact: Redactor
    # The ranks are about to be ended. Only then do we send them signals, which can interrupt a
    # native call, and only then do we ask for the source lines of the recorder's entries.
    is_final: bool

    async def state_of(self, tree: ProcessTree, rank: Rank) -> RankState:
        agent = next(
            (registration for registration in tree.registrations if registration.of_agent), None
        )
        base = RankState(rank.number, self.host, "unknown", registration=rank.registration or agent)
        probe, snapshot, crash = rank.main_probe, Snapshot(), None
        if probe and rank.running and not rank.crashed.is_set():
            base, snapshot = await self._question(base, tree, probe)
            # If the script only waits for a Python child, the child's stack says more.
            while (
                not probe.registration
                and _runs_a_child(snapshot)
                and (child := _child(tree, probe))
            ):
                probe = child
                base, snapshot = await self._question(base, tree, probe)
        # This is checked afterwards, because the rank may have ended while we were asking.
        if rank.crashed.is_set() or (not rank.running and rank.exit_code):
            base = replace(base, state="failed")
            if probe and probe.crash:
                snapshot, crash = probe.crash_snapshot, probe.crash
            elif rank.exit_code == 128 + signal.SIGABRT:
                return self._aborted_state(rank, base)
        elif not rank.running:
            base, snapshot = replace(base, state="exited"), Snapshot()
        return rank_state(base, snapshot, crash, self.code, self.redact)

    def _aborted_state(self, rank: Rank, base: RankState) -> RankState:
        """An abort takes the probe with it, so the state comes from the dump and from stderr."""
        _, stderr = rank.output()
        # We want the main thread's stack. The thread that aborted belongs to NCCL or Gloo.
        stack = dumped_stack(rank.fault or python_dump(stderr), thread=None)
        state = rank_state(base, Snapshot(stack), None, self.code, self.redact)
        return aborted_state(state, dying_words(stderr))

    async def _question(
        self, base: RankState, tree: ProcessTree, probe: ProbeLink
    ) -> tuple[RankState, Snapshot]:
        """Get one process's stack, and those of the workers or threads that it waits for."""
        exists = probe.process.is_running()
        stopped = exists and signals.is_stopped(probe.process)
        if stopped and self.is_final:
            signals.send([probe.process], signal.SIGCONT)
        state, snapshot = "stopped" if stopped else "running", Snapshot()
        if await probe.ask(HISTORY_WITH_LINES if self.is_final else HISTORY, ANSWER_TIMEOUT):
            snapshot = probe.snapshot
        elif exists and not stopped:
            state = "holds the GIL"
            snapshot = Snapshot(await probe.stack_by_signal() if self.is_final else ())
        stacks: list[Sequence[Frame]] = []
        in_loader = any(_LOADER in frame.file for frame in snapshot.stack)
        if in_loader or any(pool in frame.file for pool in _POOLS for frame in snapshot.stack):
            below = (it for it in tree.workers if probe.process.pid in it.ancestors)
            workers = [it for it in below if (it.role == WORKER) == in_loader]
            stacks += await asyncio.gather(*map(self._work_of, workers))
        if not (in_loader or any(stacks)):
            stacks += filter(user_frames, snapshot.threads)
        places = dict.fromkeys(place(stack, self.code) for stack in stacks if stack)
        return replace(base, state=state, workers=tuple(places)[:_MOST_WORKERS]), snapshot

    async def _work_of(self, worker: ProbeLink) -> Sequence[Frame]:
        """A worker's stack without the frames inherited from its parent. Empty if it is idle."""
        stack: Sequence[Frame] = ()
        if await worker.ask(STACK, ANSWER_TIMEOUT):
            stack = worker.snapshot.stack
        elif self.is_final:
            stack = await worker.stack_by_signal()
        if worker.role == WORKER:
            return fetching(stack)
        return user_frames(list(dropwhile(lambda frame: frame.function != "_bootstrap", stack)))


def _pids_by_rank(tree: ProcessTree, table: ProcessTable) -> dict[Rank, list[int]]:
    """Divide the tree's processes among its running ranks.

    A process that belongs to no rank counts for the first one, which may be waiting for it.
    """
    ranks = [rank for rank in tree.ranks if rank.running]
    # Launchers count for nobody, because they keep polling their store.
    taken = {probe.process.pid for probe in tree.launchers}
    shares = {}
    # A rank is listed after its parent, so in reverse each takes its own processes first.
    for rank in reversed(ranks):
        top = tree.entry.process.keeper.pid if rank is ranks[0] else rank.process.pid
        pids = dict.fromkeys((rank.process.pid, *table.below(top)))
        shares[rank] = [pid for pid in pids if pid not in taken]
        taken.update(shares[rank])
    return shares


def _runs_a_child(snapshot: Snapshot) -> bool:
    in_library = any(frame.file.endswith("/subprocess.py") for frame in snapshot.stack[-3:])
    return in_library or bool(_RUNS_A_CHILD.search(snapshot.source))


def _child(tree: ProcessTree, parent: ProbeLink) -> ProbeLink | None:
    """The nearest Python below `parent` that can answer. Of several, the latest to connect."""
    live = [it for it in reversed(tree.probes) if it.answers_questions and not it.closed.is_set()]
    below = [probe for probe in live if parent.process.pid in probe.ancestors]
    return min(below, key=lambda probe: len(probe.ancestors), default=None)
