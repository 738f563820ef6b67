"""Tells whether any of this host's ranks is busy, while the job makes no progress."""

from collections import deque
from collections.abc import Sequence

from trainlaunch.background import in_background
from trainlaunch.diagnose.evidence import Counters, awaited_function, synchronizes
from trainlaunch.hardware.counters import Census, Traffic, Usage, growth, read_traffic
from trainlaunch.hardware.load import Load
from trainlaunch.process.busy import Rates, busiest_thread, rates_between
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Rank
from trainlaunch.ranks.source import line_at


class Activity:
    """Since the last progress."""

    def __init__(self, trees: Sequence[ProcessTree]) -> None:
        # How many ranks waited in a collective at the last look.
        self.waiters = 0
        self._trees = trees
        self._usages: dict[Rank, Usage] = {}
        self._traffic = Traffic()
        self._positions: dict[Rank, int] = {}
        # Of each look: when it was, the seconds since the one before, and what each rank had done.
        self._looks: deque[tuple[float, float, dict[Rank, Rates]]] = deque()

    async def is_busy(self, span: float) -> bool:
        """On average over the last `span` seconds, which evens out the bursts of monitors."""
        ranks = [rank for tree in self._trees for rank in tree.ranks if rank.running]
        waits = {rank: self._waits(rank) for rank in ranks}
        self.waiters = sum(waits.values())
        census, traffic = await in_background(lambda: (Census(), read_traffic()))
        shares = {r: s for f in self._trees for r, s in _shares(f, census).items() if r in waits}
        readers = {it.process.pid for f in self._trees for it in (*f.probes, *f.workers)}
        # A GPU host has a thousand threads to read.
        usages = await in_background(
            lambda: {r: census.usage(pids, traffic.sockets, readers) for r, pids in shares.items()}
        )
        self._note(usages, traffic, waits)
        while self._looks and self._looks[-1][0] - self._looks[0][0] >= span:
            self._looks.popleft()
        seconds = max(span, sum(length for _, length, _ in self._looks))
        return any(self._mean(rank, seconds).is_busy for rank in usages)

    def uses_a_device(self, loads: Sequence[Load]) -> bool:
        """Each rank that waits in NCCL keeps a GPU busy, though with no traffic to its memory."""
        busy = [load for load in loads if load.busy]
        return len(busy) > self.waiters or any(load.moves_memory for load in busy)

    def _waits(self, rank: Rank) -> bool:
        """By its latest pulse it stands in a collective, where it stood at the last look."""
        pulse = rank.main_probe.pulse if rank.main_probe else Counters()
        before, self._positions[rank] = self._positions.get(rank), pulse.position
        if not pulse.stack or pulse.position != before:
            return False
        # Under NCCL, any line that needs the GPU may wait for a collective that was issued earlier.
        if pulse.pending == "nccl" or awaited_function(pulse.stack):
            return True
        return bool(pulse.pending) and synchronizes(pulse.stack, line_at(pulse.stack[-1]))

    def _note(self, usages: dict[Rank, Usage], traffic: Traffic, waits: dict[Rank, bool]) -> None:
        before, self._usages = self._usages, usages
        earlier, self._traffic = self._traffic, traffic
        # The kernel does not say whose traffic went through UDP, or through connections now closed.
        unowned = max(0, traffic.total - earlier.total - growth(earlier.sockets, traffic.sockets))
        rates, time, seconds = {}, 0.0, 0.0
        for rank in usages.keys() & before.keys():
            time, seconds = usages[rank].time, usages[rank].time - before[rank].time
            own = rates_between(before[rank], usages[rank])
            # While native code holds the GIL, each thread that wants it keeps waking up.
            if (probe := rank.main_probe) and probe.is_silent:
                own = Rates(busiest_thread(before[rank], usages[rank]), own.bytes)
            # A rank may spin as it waits. If data moves, its collective is only slow.
            if waits[rank]:
                rates[rank] = Rates(0.0, own.bytes)
            else:
                rates[rank] = Rates(own.cores, own.bytes + unowned / seconds)
        if rates:
            self._looks.append((time, seconds, rates))

    def _mean(self, rank: Rank, seconds: float) -> Rates:
        parts = [(length / seconds, it[rank]) for _, length, it in self._looks if rank in it]
        cores = sum(share * rates.cores for share, rates in parts)
        return Rates(cores, sum(share * rates.bytes for share, rates in parts))


def _shares(tree: ProcessTree, census: Census) -> dict[Rank, list[int]]:
    """Each running rank's processes. What belongs to none counts for the first, as it may wait."""
    ranks = [rank for rank in tree.ranks if rank.running]
    # A launcher keeps polling its store.
    taken = {probe.process.pid for probe in tree.launchers}
    shares = {}
    for rank in reversed(ranks):  # Children come after their parents.
        top = tree.entry.process.keeper.pid if rank is ranks[0] else rank.process.pid
        pids = dict.fromkeys((rank.process.pid, *census.below(top)))
        shares[rank] = [pid for pid in pids if pid not in taken]
        taken.update(shares[rank])
    return shares
