"""Counters of the work that processes and their threads do, read from outside them."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

_TICKS = os.sysconf("SC_CLK_TCK")
_DEVICES = ("/dev/nvidia", "/dev/neuron")
_NO_FILES = ("/proc/", "/sys/")

Key = TypeVar("Key")


@dataclass
class Usage:
    """Of a process tree so far, with its ended threads and children."""

    time: float
    cpu: float = 0.0
    # Bytes written to files and pipes. And to and from disks, where a mapped file shows too.
    written: int = 0
    paged: int = 0
    # By thread: the seconds that it has run, and that it has waited for a core.
    threads: dict[int, tuple[float, float]] = field(default_factory=dict)
    # Bytes: read by each thread that was asked for, through each TCP socket, and into each file.
    reads: dict[int, int] = field(default_factory=dict)
    sockets: dict[str, int] = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)
    # One of its processes has a GPU or a Neuron device open.
    has_device: bool = False


class Census:
    """One look at all processes."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = defaultdict(list)
        self._ended_children_cpu: dict[int, float] = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, ValueError, IndexError):
                stat = _read(pid, "stat").rpartition(b")")[2].split()
                self._children[int(stat[1])].append(pid)
                self._ended_children_cpu[pid] = (int(stat[13]) + int(stat[14])) / _TICKS

    def below(self, pid: int) -> Iterator[int]:
        for child in self._children[pid]:
            yield child
            yield from self.below(child)

    def usage(
        self, pids: Iterable[int], sockets: Mapping[str, int], readers: Collection[int]
    ) -> Usage:
        """The reads of the main threads of `readers` are counted too."""
        usage = Usage(time.monotonic())
        for pid in pids:
            with suppress(OSError, KeyError):
                cpu = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.
                usage.cpu += cpu + self._ended_children_cpu[pid]
                for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                    usage.threads[thread] = scheduling(pid, thread)
                io = _io(pid, "io")
                usage.written += io[b"wchar:"]
                usage.paged += io[b"read_bytes:"] + io[b"write_bytes:"]
                if pid in readers:
                    usage.reads[pid] = _io(pid, f"task/{pid}/io")[b"rchar:"]
                for name, offset in _open_files(pid):
                    usage.has_device |= name.startswith(_DEVICES)
                    if name in sockets:
                        usage.sockets[name] = sockets[name]
                    elif offset:
                        usage.offsets[name] = offset
        return usage


def growth(before: Mapping[Key, float], now: Mapping[Key, float]) -> float:
    """How far some counters have advanced in all. One that is new counts from 0."""
    return sum(max(0, count - before.get(key, 0)) for key, count in now.items())


def scheduling(pid: int, thread: int) -> tuple[float, float]:
    """The seconds that a thread has run, and that it has waited for a core. 0 once it has ended."""
    with suppress(OSError, ValueError):
        ran, queued, _ = map(int, _read(pid, f"task/{thread}/schedstat").split())
        return ran / 1e9, queued / 1e9
    return 0.0, 0.0


def _io(pid: int, name: str) -> Mapping[bytes, int]:
    """All are 0 where the kernel does not count, or does not tell us."""
    counts = defaultdict[bytes, int](int)
    with suppress(OSError):
        counts.update((key, int(n)) for key, n in map(bytes.split, _read(pid, name).splitlines()))
    return counts


def _open_files(pid: int) -> Iterator[tuple[str, int]]:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError, ValueError, IndexError):
            name = os.readlink(f"/proc/{pid}/fd/{fd}")
            is_file = name.startswith("/") and not name.startswith(_NO_FILES)
            yield name, int(_read(pid, f"fdinfo/{fd}").split()[1]) if is_file else 0


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()
