"""The memory that is left to this container, and the kernel's count of kills for the lack of it."""

import os
import re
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

# JOINED: Counters of the work that processes and their threads do, read from outside them.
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


class ProcessTable:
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


# JOINED: Counters of this host's traffic.
_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
# Established, and half closed: FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT.
_OPEN = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
# Offsets in inet_diag_msg, and of bytes_acked and bytes_received in tcp_info.
_INODE, _ATTRIBUTES, _BYTES = 68, 72, 120
# At most, in a packet.
_HEADERS = 90


@dataclass(frozen=True)
class Traffic:
    """Bytes so far."""

    # By open TCP socket, as /proc/PID/fd names it.
    sockets: Mapping[str, int] = field(default_factory=dict)
    # Through the interfaces, less the headers.
    total: int = 0


def read_traffic() -> Traffic:
    sockets: dict[str, int] = {}
    with suppress(OSError, struct.error):
        sockets.update(_tcp_sockets())
    return Traffic(sockets, _through_interfaces())


def _through_interfaces() -> int:
    with suppress(OSError, ValueError, IndexError):
        lines = Path("/proc/net/dev").read_text().splitlines()[2:]
        rows = [list(map(int, line.rpartition(":")[2].split())) for line in lines]
        return sum(row[0] + row[8] - _HEADERS * (row[1] + row[9]) for row in rows)
    return 0


def _tcp_sockets() -> Iterator[tuple[str, int]]:
    """As `ss` gets them."""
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


# A cgroup's limit, its usage, and the file cache in that: in v2 and in v1.
_COUNTERS = (
    ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
)


@dataclass(frozen=True)
class Room:
    """In bytes."""

    available: int
    total: int


def read_room(root: Path = Path("/")) -> Room:
    """Under the tightest limit: the machine's, or that of a cgroup above us."""
    machine = psutil.virtual_memory()
    rooms = [Room(machine.available, machine.total)]
    for folder in _groups(root):
        for limit, usage, cache in _COUNTERS:
            with suppress(OSError, ValueError):
                if (total := int((folder / limit).read_text())) < machine.total:
                    cached = re.findall(cache, (folder / "memory.stat").read_text(), re.MULTILINE)
                    used = int((folder / usage).read_text()) - sum(map(int, cached))
                    rooms.append(Room(total - used, total))
    return Room(min(room.available for room in rooms), min(room.total for room in rooms))


def oom_kills(root: Path = Path("/")) -> int | None:
    """None where it can't be read."""
    for folder in _groups(root):
        for name in ("memory.oom_control", "memory.events"):
            with suppress(OSError):
                counters = (folder / name).read_text()
                if count := re.search(r"^oom_kill (\d+)", counters, re.MULTILINE):
                    return int(count[1])
    return None


def _groups(root: Path) -> Iterator[Path]:
    """Ours and those above it. In a container, the mount is often our own group already."""
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        groups = [line.split(":", 2) for line in lines]
        mount = root / "sys/fs/cgroup"
        places = [(mount / "memory", path) for _, kind, path in groups if "memory" in kind]
        for top, path in places + [(mount, path) for _, kind, path in groups if not kind]:
            own = Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))
