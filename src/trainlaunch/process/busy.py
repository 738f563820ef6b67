"""The one definition of busy.

A process tree is busy when it uses a quarter of a core, moves 50 kB a second through files or the
network, or has a GPU or a NeuronCore that computes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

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
        self._last: Usage | None = None

    async def sample(self) -> Rates | None:
        """The rates since the sample before. The first has none."""
        return await in_background(self._sample)  # A GPU host has a thousand threads to read.

    def _sample(self) -> Rates | None:
        census = Census()
        pids = [pid for root in self._roots for pid in (root, *census.below(root))]
        usage = census.usage(pids, read_traffic().sockets, readers=self._roots)
        before, self._last = self._last, usage
        if not before:
            return None
        loads = self._gauge.read() if self._gauge and usage.has_device else None
        computes = any(load.busy for load in loads or ())
        return replace(rates_between(before, usage), device_computes=computes)


def busiest_thread(before: Usage, now: Usage) -> float:
    """Its share of a core. The wait for one counts only if it has hardly slept."""
    shares = _thread_shares(before, now)
    return max(
        (ran + queued if ran + queued >= 1 - _CORES else ran for ran, queued in shares), default=0.0
    )


def rates_between(before: Usage, now: Usage) -> Rates:
    seconds = now.time - before.time
    # A parent's counts take in those of its children as they end, so only the totals compare.
    cores = max(0, now.cpu - before.cpu) / seconds
    # On a crowded host, a thread that would be busy spends most of its time waiting for a core.
    cores += sum(queued for ran, queued in _thread_shares(before, now) if ran + queued >= _CORES)
    # Monitors read much from /proc. So reads count by how far open files have advanced, and in
    # full only in a script's main thread.
    read = max(growth(before.offsets, now.offsets), growth(before.reads, now.reads))
    moved = max(now.written - before.written, now.paged - before.paged, read)
    return Rates(cores, (moved + growth(before.sockets, now.sockets)) / seconds)


def _thread_shares(before: Usage, now: Usage) -> Iterator[tuple[float, float]]:
    """For each thread, the shares of the time in which it ran and in which it waited for a core."""
    seconds = now.time - before.time
    for thread, (ran, queued) in now.threads.items():
        ran_before, queued_before = before.threads.get(thread, (0, 0))
        yield (ran - ran_before) / seconds, (queued - queued_before) / seconds
