"""The one definition of busy.

A process tree is busy when it uses a quarter of a core, moves 50 kB a second through files or the
network, or has a GPU or a NeuronCore that computes.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from trainlaunch.background import in_background
from trainlaunch.hardware.activity import Census, Usage, growth
from trainlaunch.hardware.load import Gauge
from trainlaunch.hardware.network import read_traffic

_CORES, _BYTES = 0.25, 50_000


@dataclass(frozen=True)
class Rates:
    """What a process tree has done in each second between two samples."""

    cores: float = 0.0
    bytes: float = 0.0
    device_computes: bool = False

    @property
    def moves_data(self) -> bool:
        return self.bytes >= _BYTES

    @property
    def is_busy(self) -> bool:
        return self.cores >= _CORES or self.moves_data or self.device_computes


class RateSampler:
    """Follows the trees below some processes, and those processes themselves."""

    def __init__(self, roots: Iterable[int], gauge: Gauge | None = None) -> None:
        self._roots = list(roots)
        self._gauge = gauge
        self._last: tuple[float, Usage] | None = None

    async def sample(self) -> Rates | None:
        """The rates since the sample before. The first has none."""
        return await in_background(self._sample)  # A GPU host has a thousand threads to read.

    def _sample(self) -> Rates | None:
        census = Census()
        pids = [pid for root in self._roots for pid in (root, *census.below(root))]
        now, usage = time.monotonic(), census.usage(pids, read_traffic().sockets)
        last, self._last = self._last, (now, usage)
        if not last:
            return None
        then, before = last
        # On a crowded host, a thread that waits for a core wants it as much as one that has it.
        queued = growth(*({n: t.queued for n, t in it.threads.items()} for it in (before, usage)))
        # A parent's counts take in those of its children as they end, so only the totals compare.
        cpu, written, paged = (
            max(0, after - was) for was, after in zip(_totals(before), _totals(usage), strict=True)
        )
        # Reads count by how far open files have advanced, as monitors read much from /proc.
        passed = growth(before.offsets, usage.offsets)
        moved = max(written, paged, passed) + growth(before.sockets, usage.sockets)
        loads = self._gauge.read() if self._gauge and usage.has_device else None
        computes = any(load.busy for load in loads or ())
        return Rates((cpu + queued) / (now - then), moved / (now - then), computes)


def _totals(usage: Usage) -> list[float]:
    counts = usage.processes.values()
    return [sum(getattr(it, name) for it in counts) for name in ("cpu", "written", "paged")]
