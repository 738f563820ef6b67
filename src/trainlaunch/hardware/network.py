"""Counters of this host's traffic."""

import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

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
