"""Reads the memory of each rank, of its data-loader workers and of its other children."""

import resource
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from trainlaunch.diagnose.shortage import ProcessMemory
from trainlaunch.hardware.counters import NO_IO_COUNTERS, ProcessTable
from trainlaunch.hardware.memory import mapped_shared_memory, unshared_memory
from trainlaunch.ranks.process_tree import ProcessTree

# Looking for children, and at what each has for itself alone, takes this share of a core.
_SHARE = 0.002
_WORKER = "data-loader worker"


@dataclass
class Known:
    """By pid, the rank of each process that the probes have told us of."""

    ranks: dict[int, int] = field(default_factory=dict)
    workers: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, trees: Sequence[ProcessTree]) -> "Known":
        known = cls()
        for tree in trees:
            for rank in (tree.entry, *tree.nested):
                pids = [probe.process.pid for probe in rank.live_probes]
                pids = pids or [rank.process.pid] * rank.running
                known.ranks |= dict.fromkeys(pids, rank.number)
            for worker in tree.workers:
                above = (known.ranks[pid] for pid in worker.ancestors if pid in known.ranks)
                if worker.answers_questions:
                    known.workers[worker.process.pid] = next(above, tree.entry.number)
        return known


class SizeReader:
    """A fork shares most of its pages with its rank, so a child counts for its own pages alone."""

    def __init__(self) -> None:
        # The processes have written this many bytes.
        self.written = 0
        # For each child's pid, these have its rank and name, and how many of its bytes are shared.
        self._children: dict[int, tuple[int, str]] = {}
        self._inherited: dict[int, int] = {}
        self._closer_look_at = 0.0

    def read(self, known: Known, *, with_shared: bool) -> dict[str, ProcessMemory]:
        if time.monotonic() >= self._closer_look_at:
            start = time.thread_time()
            self._look_closer(known)
            self._closer_look_at = time.monotonic() + (time.thread_time() - start) / _SHARE
        owners = self._children | {pid: (rank, _WORKER) for pid, rank in known.workers.items()}
        owners |= {pid: (rank, "") for pid, rank in known.ranks.items()}
        groups, written = defaultdict(list), 0
        for pid, (rank, kind) in owners.items():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                memory = process.memory_info()
                size = memory.rss - memory.shared
                size -= self._inherited.setdefault(pid, size) if kind else 0
                limit, _ = process.rlimit(resource.RLIMIT_AS)
                shared = mapped_shared_memory(pid) if with_shared else 0
                room = limit - memory.vms if limit > 0 else None
                if memory.rss:  # A zombie has none.
                    groups[rank, kind].append((max(0, size), shared, room))
                with suppress(*NO_IO_COUNTERS):
                    counters = process.io_counters()
                    written += max(counters.write_chars, counters.write_bytes)
        self.written = written
        return {f"{rank} {kind}": _add_up(rank, kind, it) for (rank, kind), it in groups.items()}

    def _look_closer(self, known: Known) -> None:
        table, self._children, self._inherited = ProcessTable(), {}, {}
        # A nested rank comes after its launcher, and so takes its own children from that.
        ranks = {pid: rank for above, rank in known.ranks.items() for pid in table.below(above)}
        for pid in ranks.keys() - known.ranks.keys():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                memory = process.memory_info()
                self._children[pid] = ranks[pid], f"`{process.name()}` child"
                self._inherited[pid] = memory.rss - memory.shared - unshared_memory(pid)


def _add_up(rank: int, kind: str, members: list[tuple[int, int, int | None]]) -> ProcessMemory:
    sizes, shared, rooms = zip(*members, strict=True)
    name = f"rank {rank}"
    if kind:
        several = f"the {len(members)} {kind}{'s' if kind == _WORKER else 'ren'}"
        name = f"{several if members[1:] else f'a {kind}'} of {name}"
    room = min((room for room in rooms if room is not None), default=None)
    return ProcessMemory(name, rank, sum(sizes), sum(shared), room)
