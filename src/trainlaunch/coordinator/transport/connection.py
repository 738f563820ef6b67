"""One link between two hosts. It carries only data: JSON after a 4-byte length."""

import asyncio
import json
import math
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, get_args

from trainlaunch.background import any_of
from trainlaunch.coordinator.events import Event, Heard, LinkEnd, LinkEnded
from trainlaunch.coordinator.messages import Message
from trainlaunch.serial import dump, load

HEADER_SIZE = 4
MAX_SIZE = 8 * 2**20
HELLO_TIMEOUT = 10
_HELLO_SIZE = 4096
_GOODBYE_TIMEOUT = 1

T = TypeVar("T")


class ProtocolError(Exception):
    pass


BROKEN = (OSError, EOFError, ProtocolError, asyncio.TimeoutError)


@dataclass(frozen=True)
class Hello:
    job: str
    host: str
    # A side link is admitted by a ticket, which the leader has given out on the control link.
    ticket: str = ""
    # Where hosts are not known by their addresses, this admits them.
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Beat:
    pass


@dataclass(frozen=True)
class Goodbye:
    pass


Packet = Hello | Beat | Goodbye | Message
_KINDS: dict[str, type[Packet]] = {kind.__name__: kind for kind in get_args(Packet)}


def encode(packet: object) -> bytes:
    body = json.dumps([type(packet).__name__, dump(packet)]).encode()
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def body_size(header: bytes, limit: int = MAX_SIZE) -> int:
    size = int.from_bytes(header, "big")
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes, above the limit of {limit}")
    return size


def decode(body: bytes) -> Packet:
    return decode_one_of(_KINDS, body)


def decode_one_of(kinds: Mapping[str, type[T]], body: bytes) -> T:
    try:
        name, fields = json.loads(body)
        return load(kinds[name], fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({type(error).__name__})") from None


_BEAT = encode(Beat())


def beat_interval(host_timeout: float) -> float:
    return min(host_timeout / 8, 5)


class Connection:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, host_timeout: float
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._interval = beat_interval(host_timeout)
        # Round up, so that a peer which we give up finds that it was silent for the whole timeout.
        self._most_missed = math.ceil(host_timeout / self._interval)
        self._missed = 0
        self._beaten_at = self._woke_at = time.monotonic()
        # This is our longest gap between two heartbeats, until the peer shows that it has waited.
        self._own_silence = 0.0
        self._leaving = False
        self._closed = asyncio.Event()

    def send(self, frame: bytes) -> None:
        if not (self._leaving or self._writer.is_closing()):
            self._writer.write(frame)

    async def hello(self) -> Hello:
        first = await asyncio.wait_for(self._receive(_HELLO_SIZE), HELLO_TIMEOUT)
        if not isinstance(first, Hello):
            raise ProtocolError("no hello")
        return first

    async def serve(
        self, host: str, post: Callable[[Event], None], is_known_alive: Callable[[], bool]
    ) -> None:
        """Post what `host` says, and then how the link has ended."""
        self._beaten_at = time.monotonic()
        heartbeat = asyncio.create_task(self._beat(is_known_alive))
        try:
            while not isinstance(packet := await self._receive(), Goodbye):
                self._note_sign_of_life()
                if isinstance(packet, Message):
                    post(Heard(host, packet))
            how = LinkEnd.GOODBYE
        except ProtocolError:
            how = LinkEnd.GARBLED
        except BROKEN:
            how = LinkEnd.SILENT if heartbeat.done() else LinkEnd.CLOSED
        finally:
            heartbeat.cancel()
            self.drop()
        self._note_own_silence()
        post(LinkEnded(host, how, self._own_silence))

    async def leave(self) -> None:
        self.send(encode(Goodbye()))
        self._leaving = True
        # If we close first, the peer's next heartbeat causes a TCP reset that discards our unread
        # messages.
        await any_of(self._closed, timeout=_GOODBYE_TIMEOUT)
        self.drop()

    def detach(self) -> socket.socket:
        """Give the socket to another protocol. The peer must not have begun to speak that."""
        try:
            detached: socket.socket = self._writer.get_extra_info("socket").dup()
        finally:
            self.drop()
        return detached

    def drop(self) -> None:
        self._writer.transport.abort()
        self._closed.set()

    async def _receive(self, limit: int = MAX_SIZE) -> Packet:
        size = body_size(await self._reader.readexactly(HEADER_SIZE), limit)
        return decode(await self._reader.readexactly(size))

    async def _beat(self, is_known_alive: Callable[[], bool]) -> None:
        # Silence is counted in beats, not by the clock, so a pause of our own accuses nobody.
        while self._missed <= self._most_missed or is_known_alive():
            self._note_own_silence()
            self.send(_BEAT)
            await asyncio.sleep(self._interval)
            self._missed += 1
        self.drop()

    def _note_own_silence(self) -> None:
        now = time.monotonic()
        gap, self._beaten_at = now - self._beaten_at, now
        if gap > 2 * self._interval:
            self._own_silence, self._woke_at = max(gap, self._own_silence), now

    def _note_sign_of_life(self) -> None:
        self._missed = 0
        # What we read just after a freeze is old, and does not show that the peer has waited.
        if self._own_silence and time.monotonic() > self._woke_at + self._interval:
            self._own_silence = 0
