"""A connection on which two hosts share. It blocks, so it is used from a thread.

A frame is a 4-byte length, a flag, and then a piece of a file or a packet as JSON.
"""

import json
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar, get_args

from trainlaunch.checkpoints.folder import CannotShare
from trainlaunch.checkpoints.ledger import Entry
from trainlaunch.diagnose.cause import clip
from trainlaunch.serial import dump, load

CHUNK_SIZE = 2**20
_HEADER = struct.Struct("!I?")
_MOST_IN_A_LIST = 2_000_000
_PULSE_INTERVAL = 1.0
_LAST_WORDS = 1.0
_LONGEST_REASON = 600


@dataclass(frozen=True)
class Next:
    """Ends a list, or a turn."""


@dataclass(frozen=True)
class Busy:
    """A sign of life."""


@dataclass(frozen=True)
class Role:
    """A host takes no part if an earlier one has the very same folder."""

    takes_part: bool


@dataclass(frozen=True)
class Want:
    name: str


@dataclass(frozen=True)
class Offer:
    """The leader has a list of Wants for this host."""


@dataclass(frozen=True)
class File:
    """Its bytes follow, and then its Digest."""

    name: str


@dataclass(frozen=True)
class Digest:
    sha256: str


@dataclass(frozen=True)
class Failed:
    why: str


Packet = Next | Busy | Role | Entry | Want | Offer | File | Digest | Failed
_KINDS: dict[str, type[Packet]] = {kind.__name__: kind for kind in get_args(Packet)}
P = TypeVar("P", bound=Packet)


def frame(item: Packet | bytes) -> bytes:
    if isinstance(item, bytes):
        return _HEADER.pack(len(item), True) + item
    body = json.dumps([type(item).__name__, dump(item)]).encode()
    return _HEADER.pack(len(body), False) + body


class Link:
    def __init__(self, peer: str, connection: socket.socket) -> None:
        self.peer = peer
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._pulsed = time.monotonic()
        self._broken = False

    def send(self, item: Packet | bytes) -> None:
        self.send_frame(frame(item))

    def send_list(self, packets: Iterable[Packet]) -> None:
        for packet in (*packets, Next()):
            self.send(packet)

    def send_frame(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            self._broken = True
            if isinstance(error, ConnectionError):
                self.receive()  # It raises, with the peer's reason if that has come.
            raise self._lost(error) from None

    def pulse(self) -> None:
        """Call it often during long work. A link that has broken does not end that work."""
        if time.monotonic() > self._pulsed + _PULSE_INTERVAL and not self._broken:
            self._pulsed = time.monotonic()
            with suppress(CannotShare):
                self.send(Busy())

    def receive(self) -> Packet | bytes:
        while isinstance(item := self._receive(), Busy):
            pass
        if isinstance(item, Failed):
            raise CannotShare(clip(" ".join(item.why.split()), _LONGEST_REASON))
        return item

    def expect(self, kind: type[P]) -> P:
        if not isinstance(item := self.receive(), kind):
            raise self.garbled()
        return item

    def receive_list(self, kind: type[P]) -> Iterator[P]:
        for _ in range(_MOST_IN_A_LIST):
            if isinstance(item := self.receive(), Next):
                return
            if not isinstance(item, kind):
                raise self.garbled()
            yield item
        raise CannotShare(f"{self.peer} has listed more than {_MOST_IN_A_LIST:,} files")

    def garbled(self) -> CannotShare:
        return CannotShare(f"{self.peer} has sent something that makes no sense")

    def fail(self, why: str) -> None:
        if not self._broken:
            with suppress(OSError):
                self._socket.settimeout(_LAST_WORDS)
                self._socket.sendall(frame(Failed(why)))

    def interrupt(self) -> None:
        """From another thread: make every use of the link fail."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def _receive(self) -> Packet | bytes:
        size, is_chunk = _HEADER.unpack(self._read(_HEADER.size))
        if size > CHUNK_SIZE:
            raise self.garbled()
        body = self._read(size)
        if is_chunk:
            return body
        try:
            name, fields = json.loads(body)
            return load(_KINDS[name], fields)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self.garbled() from None

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except OSError as error:
            raise self._lost(error) from None
        if len(data) < size:
            raise self._lost(OSError("it was closed"))
        return data

    def _lost(self, error: OSError) -> CannotShare:
        return CannotShare(f"The link to {self.peer} has broken: {error.strerror or error}")
