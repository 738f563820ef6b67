"""One link between two hosts: messages, heartbeats and goodbyes."""

import asyncio
import math
import socket
import time
from collections.abc import Callable

from trainlaunch.background import any_of
from trainlaunch.coordinator.events import Ending, Event, Heard, LinkEnded
from trainlaunch.coordinator.messages import Message
from trainlaunch.coordinator.terms import beat_interval
from trainlaunch.coordinator.transport import wire
from trainlaunch.coordinator.transport.wire import Beat, Goodbye, Hello, Packet, ProtocolError

HELLO_TIMEOUT = 10
BROKEN = (OSError, EOFError, ProtocolError, asyncio.TimeoutError)
_HELLO_SIZE = 4096
_GOODBYE_TIMEOUT = 1
_BEAT = wire.encode(Beat())


class Connection:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, host_timeout: float
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._interval = beat_interval(host_timeout)
        # Rounded up, as a peer that we give up must find that it was silent for all of the timeout.
        self._most_missed = math.ceil(host_timeout / self._interval)
        self._missed = 0
        # When we last sent a beat. And our longest gap that the peer may not have waited out.
        self._beaten_at = self._woke_at = time.monotonic()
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
            how = Ending.GOODBYE
        except ProtocolError:
            how = Ending.GARBLED
        except BROKEN:
            how = Ending.SILENT if heartbeat.done() else Ending.CLOSED
        finally:
            heartbeat.cancel()
            self.drop()
        self._note_own_silence()
        post(LinkEnded(host, how, self._own_silence))

    async def leave(self) -> None:
        self.send(wire.encode(Goodbye()))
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

    async def _receive(self, limit: int = wire.MAX_SIZE) -> Packet:
        size = wire.body_size(await self._reader.readexactly(wire.HEADER_SIZE), limit)
        return wire.decode(await self._reader.readexactly(size))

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
