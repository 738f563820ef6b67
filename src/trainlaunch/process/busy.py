"""The one definition of busy.

A process tree is busy when it uses a quarter of a core, moves 50 kB a second through files or the
network, or has a GPU or a NeuronCore that computes.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from trainlaunch.background import in_background
from trainlaunch.hardware.counters import ProcessTable, Usage, growth, read_traffic
from trainlaunch.hardware.load import Gauge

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
        table = ProcessTable()
        pids = [pid for root in self._roots for pid in (root, *table.below(root))]
        usage = table.usage(pids, read_traffic().sockets, readers=self._roots)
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


# JOINED: Tells whether a process is writing, from /proc alone, so that no stalled disk can hold us up.
# Bytes a second.
_RATE = 1e6
# The longest pause in seconds: inside a large file, and between two files.
_PAUSE_IN_A_FILE, _PAUSE_BETWEEN_FILES = 10.0, 2.0
# A file that has only just been opened has had no time to show its rate.
_HEAD_START = 1.0
_NOT_FILES = ("/dev/", "/proc/", "/sys/", "/memfd:")


@dataclass(frozen=True)
class OpenFile:
    path: str
    offset: int
    appends: bool


def open_for_writing(processes: Iterable[psutil.Process]) -> list[OpenFile]:
    return [file for process in processes for file in _open_for_writing(process.pid)]


def _open_for_writing(pid: int) -> Iterator[OpenFile]:
    # psutil's `open_files` would ask each file's disk about it.
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError, ValueError):
                path = os.readlink(f"/proc/{pid}/fd/{fd}")
                if path.startswith("/") and not path.startswith(_NOT_FILES):
                    _, offset, _, flags, *_ = Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes().split()
                    if int(flags, 8) & os.O_ACCMODE != os.O_RDONLY:
                        yield OpenFile(path, int(offset), bool(int(flags, 8) & os.O_APPEND))


class WriteRate:
    """Follows one process. Each megabyte that it writes to files counts as a second of writing."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._offsets, self._stored = self._read_offsets(), self._read_stored()
        self._updated = time.monotonic()
        self._until = self._updated + _HEAD_START * bool(self._offsets)

    def update(self) -> bool:
        """Say whether the process is writing."""
        now, offsets, stored = time.monotonic(), self._read_offsets(), self._read_stored()
        # The kernel's count has the files that were closed since, but nothing on tmpfs or FUSE.
        earned = max(growth(self._offsets, offsets), stored - self._stored) / _RATE
        until = max(self._until, self._updated) + earned
        if offsets.keys() - self._offsets.keys():
            until = max(until, now + _HEAD_START)
        is_in_a_file = any(at >= _RATE for at in offsets.values())
        self._until = min(until, now + (_PAUSE_IN_A_FILE if is_in_a_file else _PAUSE_BETWEEN_FILES))
        self._offsets, self._stored, self._updated = offsets, stored, now
        return self._until > now

    def _read_offsets(self) -> dict[str, int]:
        return {file.path: file.offset for file in _open_for_writing(self._process.pid)}

    def _read_stored(self) -> int:
        with suppress(psutil.Error, OSError, RuntimeError, ValueError):
            return self._process.io_counters().write_bytes
        return 0


def any_changed(folders: Iterable[Path], since: int) -> bool:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(OSError):
                    if os.lstat(os.path.join(parent, name)).st_ctime_ns >= since:
                        return True
    return False
