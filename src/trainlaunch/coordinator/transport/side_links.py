"""Further connections to the leader's port, so that bulk data never delays a heartbeat."""

import asyncio
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from trainlaunch.background import any_of
from trainlaunch.coordinator.transport.connection import (
    HEADER_SIZE,
    Beat,
    Hello,
    ProtocolError,
    body_size,
    decode_one_of,
    encode,
)
from trainlaunch.diagnose.wording import name_hosts

T = TypeVar("T")

CHUNK_SIZE = 2**20
_KEEPALIVE_INTERVAL = 5
_BEAT_INTERVAL = 1.0
_MOST_IN_A_LIST = 2_000_000


class LinkClosed(ConnectionError):
    """The peer is gone. Most likely it has failed, and reports a cause of its own."""


@dataclass(frozen=True)
class EndOfList:
    pass


class SideLink:
    """Carries the control channel's frames, and raw bytes. It blocks, so use it from a thread."""

    def __init__(self, peer: str, connection: socket.socket) -> None:
        self.peer = peer
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._beaten_at = time.monotonic()

    def send(self, message: object) -> None:
        self.send_bytes(encode(message))

    def send_list(self, messages: Iterable[object]) -> None:
        for message in messages:
            self.send(message)
        self.send(EndOfList())

    def send_bytes(self, data: bytes) -> None:
        with self._naming_the_peer():
            self._socket.sendall(data)

    def beat(self) -> None:
        """Call this often during long work. It raises if the link has been closed meanwhile."""
        if time.monotonic() > self._beaten_at + _BEAT_INTERVAL:
            self._beaten_at = time.monotonic()
            self.send(Beat())

    def receive(self, kind: type[T]) -> T:
        if not isinstance(message := self._next(kind), kind):
            raise self.garbled()
        return message

    def receive_list(self, kind: type[T]) -> Iterator[T]:
        for _ in range(_MOST_IN_A_LIST):
            if not isinstance(message := self._next(kind), kind):
                return
            yield message
        raise ConnectionError(f"{self.peer} has listed more than {_MOST_IN_A_LIST:,} items")

    def receive_bytes(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, CHUNK_SIZE):
            yield self._read(min(CHUNK_SIZE, size - start))

    def garbled(self) -> ConnectionError:
        return ConnectionError(f"{self.peer} has sent something that makes no sense")

    def interrupt(self) -> None:
        """Make every use of the link fail. Another thread may call this."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def _next(self, kind: type) -> object:
        kinds: dict[str, type[object]] = {it.__name__: it for it in (kind, Beat, EndOfList)}
        try:
            while True:
                body = self._read(body_size(self._read(HEADER_SIZE)))
                if not isinstance(message := decode_one_of(kinds, body), Beat):
                    return message
        except ProtocolError:
            raise self.garbled() from None

    def _read(self, size: int) -> bytes:
        with self._naming_the_peer():
            if len(data := self._reader.read(size)) < size:
                raise ConnectionError("it was closed")
        return data

    @contextmanager
    def _naming_the_peer(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            stalled = f"{self.peer} has stalled. Check its disk and the network"
            raise ConnectionError(stalled) from None
        except OSError as error:
            broken = f"the link to {self.peer} has broken ({error.strerror or error})"
            raise LinkClosed(broken) from None


class ExpectedLinks:
    """One ticket admits one side link from each of `hosts`."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self.ticket = secrets.token_hex(16)
        self._awaited = dict.fromkeys(hosts)
        self._links: dict[str, socket.socket] = {}
        self._complete = asyncio.Event()

    def awaits(self, hello: Hello) -> bool:
        is_valid = hello.ticket.isascii() and secrets.compare_digest(hello.ticket, self.ticket)
        return is_valid and hello.host in self._awaited

    def add(self, host: str, link: socket.socket) -> None:
        del self._awaited[host]
        self._links[host] = link
        if not self._awaited:
            self._complete.set()

    async def collect(self, patience: float) -> dict[str, socket.socket]:
        """Each link gives up when its peer has kept it waiting for `patience` seconds."""
        try:
            if not await any_of(self._complete, timeout=patience):
                missing = name_hosts(list(self._awaited))
                raise ConnectionError(f"{missing} did not connect within {patience:g} s")
            links, self._links = self._links, {}
        finally:
            self.close()
        for link in links.values():
            link.settimeout(patience)
        return links

    def close(self) -> None:
        self._awaited.clear()
        while self._links:
            self._links.popitem()[1].close()


def outwait_leader(link: socket.socket, patience: float) -> socket.socket:
    """The leader may serve others for any length of time, so only a dead link ends the wait."""
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        link.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_INTERVAL)
    milliseconds = int(min(2000 * patience, 2**31 - 1))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return link
