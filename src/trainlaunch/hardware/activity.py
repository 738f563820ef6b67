"""Counters of the work that processes and their threads do, read from outside them."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

_TICKS = os.sysconf("SC_CLK_TCK")
_DEVICES = ("/dev/nvidia", "/dev/neuron")
_NO_FILES = ("/proc/", "/sys/")

Key = TypeVar("Key")


@dataclass(frozen=True)
class Counts:
    """Of a thread, so far. Or of a process, with its ended threads and children."""

    cpu: float = 0.0
    # Bytes through calls on files and pipes, and those of them that were written. What `send` and
    # `recv` move is left out.
    called: int = 0
    written: int = 0
    # To and from disks, in whole pages. A mapped file shows only here.
    paged: int = 0


@dataclass(frozen=True)
class Thread:
    pid: int
    name: str = ""
    counts: Counts = field(default_factory=Counts)
    # Seconds that it has waited for a core, and how often it has gone to sleep.
    queued: float = 0.0
    sleeps: int = 0
    in_disk_wait: bool = False


@dataclass(frozen=True)
class Usage:
    """Of a process tree. Processes and threads go by their ids."""

    processes: Mapping[int, Counts] = field(default_factory=dict)
    threads: Mapping[int, Thread] = field(default_factory=dict)
    # By the name that /proc gives each TCP socket: its bytes, and the first process that has it.
    sockets: Mapping[str, int] = field(default_factory=dict)
    holders: Mapping[str, int] = field(default_factory=dict)
    # The place in each open file.
    offsets: Mapping[str, int] = field(default_factory=dict)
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

    def usage(self, pids: Iterable[int], traffic: Mapping[str, int]) -> Usage:
        """A parent comes before its children, which inherit its sockets."""
        processes, threads, holders, offsets = {}, dict[int, Thread](), dict[str, int](), {}
        has_device = False
        for pid in pids:
            with suppress(OSError, KeyError):
                cpu = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.
                processes[pid] = _counts(cpu + self._ended_children_cpu[pid], pid, "io")
                threads.update(_threads(pid))
                for name, offset in _open_files(pid):
                    has_device |= name.startswith(_DEVICES)
                    if name in traffic:
                        holders.setdefault(name, pid)
                    elif offset:
                        offsets[name] = offset
        sockets = {name: traffic[name] for name in holders}
        return Usage(processes, threads, sockets, holders, offsets, has_device)


def growth(before: Mapping[Key, float], now: Mapping[Key, float]) -> float:
    """How far some counters have advanced in all. One that is new counts from 0."""
    return sum(max(0, count - before.get(key, 0)) for key, count in now.items())


def _threads(pid: int) -> Iterator[tuple[int, Thread]]:
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(OSError, ValueError, KeyError):
            ran, queued, _ = map(int, _read(pid, f"task/{thread}/schedstat").split())
            lines = _read(pid, f"task/{thread}/status").decode(errors="replace")
            status = dict(re.findall(r"(?m)^(Name|State|voluntary)\w*:\t(\S*)", lines))
            counts = _counts(ran / 1e9, pid, f"task/{thread}/io")
            sleeps, waits = int(status["voluntary"]), status["State"] == "D"
            yield int(thread), Thread(pid, status["Name"], counts, queued / 1e9, sleeps, waits)


def _counts(cpu: float, pid: int, name: str) -> Counts:
    with suppress(OSError, KeyError):
        io = {key: int(count) for key, count in map(bytes.split, _read(pid, name).splitlines())}
        written, paged = io[b"wchar:"], io[b"read_bytes:"] + io[b"write_bytes:"]
        return Counts(cpu, io[b"rchar:"] + written, written, paged)
    return Counts(cpu)


def _open_files(pid: int) -> Iterator[tuple[str, int]]:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError, ValueError, IndexError):
            name = os.readlink(f"/proc/{pid}/fd/{fd}")
            is_file = name.startswith("/") and not name.startswith(_NO_FILES)
            yield name, int(_read(pid, f"fdinfo/{fd}").split()[1]) if is_file else 0


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()
