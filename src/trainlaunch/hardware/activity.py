"""Counters of the work that processes and GPUs do, read from outside them."""

import os
import re
import shutil
import socket
import struct
import subprocess
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
_ESTABLISHED = 1 << 1
# Offsets in inet_diag_msg, and of bytes_acked and bytes_received in tcp_info.
_PORTS, _INODE, _ATTRIBUTES, _BYTES = 4, 68, 72, 120


@dataclass(frozen=True)
class Usage:
    """Of a process tree, so far."""

    pids: frozenset[int] = frozenset()
    cpu: float = 0.0
    # Bytes through files, pipes and TCP sockets.
    io: int = 0
    in_disk_wait: bool = False
    # The CPU time outside the main process, and how often that one's main thread has slept.
    children_cpu: float = 0.0
    voluntary_switches: int = 0


class Census:
    """One look at all processes."""

    def __init__(self, ignored_ports: Collection[int] = ()) -> None:
        self._children: dict[int, list[int]] = defaultdict(list)
        self._states: dict[int, bytes] = {}
        self._traffic = _tcp_traffic(ignored_ports)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, ValueError):
                state, parent, _ = _read(pid, "stat").rpartition(b")")[2].split(maxsplit=2)
                self._children[int(parent)].append(pid)
                self._states[pid] = state

    def below(self, pid: int) -> Iterator[int]:
        for child in self._children[pid]:
            yield child
            yield from self.below(child)

    def usage(self, processes: Iterable[int], main: int) -> Usage:
        pids = frozenset(processes).intersection(self._states)
        cpu, io, voluntary_switches = {}, 0, 0
        for pid in pids:
            with suppress(OSError):
                cpu[pid] = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.
                if pid == main:
                    voluntary_switches = sum(
                        map(int, re.findall(rb"\nvoluntary\D+(\d+)", _read(pid, "status")))
                    )
                io += sum(map(int, re.findall(rb"(?:char|_bytes): (\d+)", _read(pid, "io"))))
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    io += self._traffic.get(os.readlink(f"/proc/{pid}/fd/{fd}"), 0)
        in_disk_wait = any(self._states[pid] == b"D" for pid in pids)
        total = sum(cpu.values())
        return Usage(pids, total, io, in_disk_wait, total - cpu.get(main, 0), voluntary_switches)


def busy_gpus(environ: Mapping[str, str]) -> int | None:
    """None where it cannot be read, as under MIG."""
    program = shutil.which("nvidia-smi", path=environ.get("PATH")) or "nvidia-smi"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        loads = subprocess.run([program, *query], capture_output=True, timeout=10).stdout.split()
        return sum(int(load) > 0 for load in loads) if loads else None
    return None


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()


def _tcp_traffic(ignored_ports: Collection[int]) -> dict[str, int]:
    """Bytes by socket, as `ss` gets them. /proc/PID/io leaves out what `send` and `recv` move."""
    traffic = {}
    with suppress(OSError, struct.error):
        for family in (socket.AF_INET, socket.AF_INET6):
            for entry in _diagnose_sockets(family):
                offset = _ATTRIBUTES
                while offset < len(entry):
                    size, kind = struct.unpack_from("HH", entry, offset)
                    if kind == _INET_DIAG_INFO:
                        ports = struct.unpack_from("!HH", entry, _PORTS)
                        if not any(port in ignored_ports for port in ports):
                            (inode,) = struct.unpack_from("I", entry, _INODE)
                            counts = struct.unpack_from("=QQ", entry, offset + 4 + _BYTES)
                            traffic[f"socket:[{inode}]"] = sum(counts)
                        break
                    offset += max(4, size + 3 & ~3)
    return traffic


def _diagnose_sockets(family: int) -> Iterator[bytes]:
    request = struct.pack(
        "BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _ESTABLISHED
    )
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
