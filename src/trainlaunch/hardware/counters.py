"""Reads the kernel's counters: the work that processes do, and network traffic.

Nothing here touches a disk, so a stalled file system cannot block a caller. psutil is used wherever
it gives a counter at a cost that we can afford.
"""

import os
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import psutil

_TICKS = os.sysconf("SC_CLK_TCK")
_DEVICES = ("/dev/nvidia", "/dev/neuron")
_KERNEL_FILES = ("/proc/", "/sys/")
# What psutil's `io_counters` raises where the kernel does not count I/O, or hides the counts.
NO_IO_COUNTERS = (psutil.Error, AttributeError, OSError, RuntimeError, ValueError)

# These are from the kernel's sock_diag interface (`man 7 sock_diag`).
_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
# The TCP states in which data can move: ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT.
_OPEN = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
# Two offsets in inet_diag_msg, and the offset of bytes_acked and bytes_received in tcp_info.
_INODE, _ATTRIBUTES, _BYTES = 68, 72, 120
# A packet has at most this many bytes of headers.
_HEADERS = 90

Key = TypeVar("Key")


@dataclass
class Usage:
    """What a process tree has used up to `time`, including its threads and children that ended."""

    time: float
    cpu: float = 0.0
    # Bytes written to files and pipes.
    written: int = 0
    # Bytes moved to and from disks. Memory-mapped files show only here.
    paged: int = 0
    # For each thread, the seconds that it has run and the seconds that it has waited for a core.
    threads: dict[int, tuple[float, float]] = field(default_factory=dict)
    # Bytes read by the main thread of each process that the caller named as a reader.
    reads: dict[int, int] = field(default_factory=dict)
    # Bytes sent and received through each TCP socket.
    sockets: dict[str, int] = field(default_factory=dict)
    # The position in each open file.
    offsets: dict[str, int] = field(default_factory=dict)
    # One of the processes has a GPU or a Neuron device open.
    has_device: bool = False


@dataclass(frozen=True)
class OpenFile:
    """One descriptor of a process. A pipe or a socket has a path such as "socket:[1234]"."""

    path: str
    offset: int = 0
    flags: int = os.O_RDONLY

    @property
    def is_writable(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def appends(self) -> bool:
        return bool(self.flags & os.O_APPEND)


@dataclass(frozen=True)
class Traffic:
    """The bytes that this host has sent and received so far."""

    # For each open TCP socket, under the name that /proc/PID/fd gives it.
    sockets: Mapping[str, int] = field(default_factory=dict)
    # Through all interfaces, without the packets' headers.
    total: int = 0


class ProcessTable:
    """A snapshot of all processes on this host, from which any tree's usage can be read."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = defaultdict(list)
        self._ended_children_cpu: dict[int, float] = {}
        # `psutil.process_iter` takes twice as long, and a shutdown does this twice a second for
        # each rank.
        for pid in psutil.pids():
            with suppress(OSError, ValueError, IndexError):
                stat = stat_fields(pid)
                self._children[int(stat[1])].append(pid)
                self._ended_children_cpu[pid] = (int(stat[13]) + int(stat[14])) / _TICKS

    def below(self, pid: int) -> Iterator[int]:
        for child in self._children[pid]:
            yield child
            yield from self.below(child)

    def usage(
        self, pids: Iterable[int], sockets: Mapping[str, int], readers: Collection[int]
    ) -> Usage:
        """Add up the usage of `pids`. For those in `readers`, count the main thread's reads too."""
        usage = Usage(time.monotonic())
        for pid in pids:
            with suppress(OSError, KeyError):
                # This is the clock that clock_getcpuclockid would give for the process.
                usage.cpu += time.clock_gettime(~pid << 3 | 2) + self._ended_children_cpu[pid]
                for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                    usage.threads[thread] = scheduling(pid, thread)
                with suppress(*NO_IO_COUNTERS):
                    io = psutil.Process(pid).io_counters()
                    usage.written += io.write_chars
                    usage.paged += io.read_bytes + io.write_bytes
                    if pid in readers:  # psutil has no counters for a single thread.
                        usage.reads[pid] = int(_read(pid, f"task/{pid}/io").split()[1])
                for file in open_files(pid):
                    usage.has_device |= file.path.startswith(_DEVICES)
                    if file.path in sockets:
                        usage.sockets[file.path] = sockets[file.path]
                    elif file.offset:
                        usage.offsets[file.path] = file.offset
        return usage


def open_files(pid: int, skipped: tuple[str, ...] = ()) -> Iterator[OpenFile]:
    """List a process's descriptors, except those in /proc, /sys or below a `skipped` prefix.

    psutil's `open_files` calls `stat` on each file, which blocks if the file's disk is stalled.
    """
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError, ValueError):
                path = os.readlink(f"/proc/{pid}/fd/{fd}")
                if not path.startswith("/"):
                    yield OpenFile(path)
                elif not path.startswith(_KERNEL_FILES + skipped):
                    _, offset, _, flags, *_ = _read(pid, f"fdinfo/{fd}").split()
                    yield OpenFile(path, int(offset), int(flags, 8))


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the command's name, so the state comes first."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def growth(before: Mapping[Key, float], now: Mapping[Key, float]) -> float:
    """How far some counters have advanced in total. A new counter counts from 0."""
    return sum(max(0, count - before.get(key, 0)) for key, count in now.items())


def scheduling(pid: int, thread: int) -> tuple[float, float]:
    """The seconds that a thread has run, and the seconds that it has waited for a core.

    Both are 0 once the thread has ended. psutil does not give the second figure.
    """
    with suppress(OSError, ValueError):
        ran, queued, _ = map(int, _read(pid, f"task/{thread}/schedstat").split())
        return ran / 1e9, queued / 1e9
    return 0.0, 0.0


def read_traffic() -> Traffic:
    sockets: dict[str, int] = {}
    with suppress(OSError, struct.error):
        sockets.update(_tcp_sockets())
    total = 0
    with suppress(OSError, ValueError):
        if net := psutil.net_io_counters(nowrap=False):
            headers = _HEADERS * (net.packets_recv + net.packets_sent)
            total = net.bytes_recv + net.bytes_sent - headers
    return Traffic(sockets, total)


def _tcp_sockets() -> Iterator[tuple[str, int]]:
    """Each open TCP socket with its bytes so far. Only netlink has these, where `ss` gets them."""
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in _diagnose_sockets(family):
            offset = _ATTRIBUTES
            while offset < len(entry):
                size, kind = struct.unpack_from("HH", entry, offset)
                if kind == _INET_DIAG_INFO:
                    (inode,) = struct.unpack_from("I", entry, _INODE)
                    counts = struct.unpack_from("=QQ", entry, offset + 4 + _BYTES)
                    yield f"socket:[{inode}]", sum(counts)
                    break
                offset += max(4, size + 3 & ~3)


def _diagnose_sockets(family: int) -> Iterator[bytes]:
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _OPEN)
    header = struct.pack("IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(header + request)
        while replies := kernel.recv(2**16):
            while replies:
                size, kind = struct.unpack_from("IH", replies)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield replies[16:size]
                replies = replies[size + 3 & ~3 :]


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()
