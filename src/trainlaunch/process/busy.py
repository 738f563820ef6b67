"""Decides whether processes are busy, and whether a process is writing files.

A process tree is busy when it uses a quarter of a core, moves 50 kB a second through files or the
network, or has a GPU or a NeuronCore that computes. A busy rank is never ended as hung, and a busy
background child is waited for.

A process is writing when it writes 1 MB a second to files. A signal that would kill such a process
is delayed, since the process is probably saving a checkpoint.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from trainlaunch.background import in_background
from trainlaunch.hardware.counters import (
    NO_IO_COUNTERS,
    OpenFile,
    ProcessTable,
    Usage,
    growth,
    open_files,
    read_traffic,
)
from trainlaunch.hardware.load import LoadReader

# The limits for busy: a share of a core, and bytes a second.
_CORES, _BYTES = 0.25, 50_000
# The limit for writing, in bytes a second.
_RATE = 1e6
# A save may pause for this many seconds inside a large file, and between two files.
_PAUSE_IN_A_FILE, _PAUSE_BETWEEN_FILES = 10.0, 2.0
# A file that was just opened counts as writing for this long, as it has no rate yet.
_HEAD_START = 1.0
_NOT_ON_DISK = ("/dev/", "/memfd:")


@dataclass(frozen=True)
class Rates:
    """What a process tree did between two samples: its share of cores, and its bytes a second."""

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
    """Measures the rates of some processes together with all their descendants."""

    def __init__(self, roots: Iterable[int], load_reader: LoadReader | None = None) -> None:
        self._roots = list(roots)
        self._load_reader = load_reader
        self._last: Usage | None = None

    async def sample(self) -> Rates | None:
        """Return the rates since the previous sample, or None for the first sample."""
        return await in_background(self._sample)  # A GPU host has a thousand threads to read.

    def _sample(self) -> Rates | None:
        table = ProcessTable()
        pids = [pid for root in self._roots for pid in (root, *table.below(root))]
        usage = table.usage(pids, read_traffic().sockets, readers=self._roots)
        before, self._last = self._last, usage
        if not before:
            return None
        loads = self._load_reader.read() if self._load_reader and usage.has_device else None
        computes = any(load.busy for load in loads or ())
        return replace(rates_between(before, usage), device_computes=computes)


class WriteRate:
    """Tells whether one process is writing.

    Each megabyte that the process writes to files earns it one second in which it counts as
    writing. That carries a save over its pauses.
    """

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._offsets, self._stored = self._read_offsets(), self._read_stored()
        self._updated = time.monotonic()
        self._until = self._updated + _HEAD_START * bool(self._offsets)

    @property
    def files(self) -> list[str]:
        """The files that were open for writing at the last sample."""
        return list(self._offsets)

    def update(self) -> bool:
        """Take a sample, and return whether the process is writing."""
        now, offsets, stored = time.monotonic(), self._read_offsets(), self._read_stored()
        # The kernel's count includes files that have been closed, but misses tmpfs and FUSE. The
        # offsets of open files cover those.
        earned = max(growth(self._offsets, offsets), stored - self._stored) / _RATE
        until = max(self._until, self._updated) + earned
        if offsets.keys() - self._offsets.keys():
            until = max(until, now + _HEAD_START)
        is_in_a_file = any(at >= _RATE for at in offsets.values())
        self._until = min(until, now + (_PAUSE_IN_A_FILE if is_in_a_file else _PAUSE_BETWEEN_FILES))
        self._offsets, self._stored, self._updated = offsets, stored, now
        return self._until > now

    def _read_offsets(self) -> dict[str, int]:
        return {file.path: file.offset for file in open_for_writing([self._process])}

    def _read_stored(self) -> int:
        with suppress(*NO_IO_COUNTERS):
            return self._process.io_counters().write_bytes
        return 0


def busiest_thread(before: Usage, now: Usage) -> float:
    """The share of a core that the busiest thread used.

    Time spent waiting for a core counts only for a thread that hardly slept, because threads that
    merely keep waking up to ask for the GIL wait for a core too.
    """
    shares = _thread_shares(before, now)
    return max(
        (ran + queued if ran + queued >= 1 - _CORES else ran for ran, queued in shares), default=0.0
    )


def rates_between(before: Usage, now: Usage) -> Rates:
    seconds = now.time - before.time
    # A child's CPU time moves to its parent when it ends, so only the totals can be compared.
    cores = max(0, now.cpu - before.cpu) / seconds
    # On a crowded host, a thread that would be busy spends most of its time waiting for a core.
    cores += sum(queued for ran, queued in _thread_shares(before, now) if ran + queued >= _CORES)
    # A resource monitor reads a lot from /proc, and that must not count as work. So we count how
    # far open files have advanced, and count every read only in a script's main thread.
    read = max(growth(before.offsets, now.offsets), growth(before.reads, now.reads))
    moved = max(now.written - before.written, now.paged - before.paged, read)
    return Rates(cores, (moved + growth(before.sockets, now.sockets)) / seconds)


def open_for_writing(processes: Iterable[psutil.Process]) -> list[OpenFile]:
    files = (file for process in processes for file in open_files(process.pid, _NOT_ON_DISK))
    return [file for file in files if file.is_writable]


def _thread_shares(before: Usage, now: Usage) -> Iterator[tuple[float, float]]:
    """For each thread, the shares of the time in which it ran and in which it waited for a core."""
    seconds = now.time - before.time
    for thread, (ran, queued) in now.threads.items():
        ran_before, queued_before = before.threads.get(thread, (0, 0))
        yield (ran - ran_before) / seconds, (queued - queued_before) / seconds
