"""Connections between a leader and the other hosts: admission, heartbeats and goodbyes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from trainlaunch.background import any_of
from trainlaunch.cluster import messages
from trainlaunch.coordinator.messages import Beat, Goodbye, Hello, Message, ProtocolError
from trainlaunch.coordinator.transport.names import Addresses, pauses
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job

log = logging.getLogger("trainlaunch")

_HELLO_SIZE = 4096
_HELLO_TIMEOUT = 10
_GOODBYE_TIMEOUT = 1
_MOST_UNADMITTED = 256
_BROKEN = (OSError, EOFError, ProtocolError, asyncio.TimeoutError)


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._silence = 0.0
        self._leaving = False
        self._loss = ""
        self._closed = asyncio.Event()

    def send(self, message: Message | bytes) -> None:
        if not (self._leaving or self._writer.is_closing()):
            self._writer.write(message if isinstance(message, bytes) else messages.encode(message))

    async def receive(self, limit: int = messages.MAX_SIZE) -> Message:
        size = messages.body_size(await self._reader.readexactly(messages.HEADER_SIZE), limit)
        return messages.decode(await self._reader.readexactly(size))

    async def hello(self) -> Hello:
        first = await asyncio.wait_for(self.receive(_HELLO_SIZE), _HELLO_TIMEOUT)
        if not isinstance(first, Hello):
            raise ProtocolError("no hello")
        return first

    async def serve(
        self, heard: Callable[[Message], None], timeout: float, still_trains: Callable[[], bool]
    ) -> str:
        """Pass messages on until the end. Return how the peer was lost, or "" after a goodbye."""
        heartbeat = asyncio.create_task(self._beat(timeout, still_trains))
        try:
            while not isinstance(message := await self.receive(), Goodbye):
                self._silence = 0
                if not isinstance(message, Beat):
                    asyncio.get_running_loop().call_soon(heard, message)
            return ""
        except ProtocolError as error:
            return f"it sent {error}"
        except _BROKEN:
            return "" if self._leaving else self._loss or "its supervisor ended without a word"
        finally:
            heartbeat.cancel()
            self.drop()
            await asyncio.sleep(0)  # Its last messages are heard before its end is.

    async def leave(self) -> None:
        self.send(Goodbye())
        self._leaving = True
        # The peer closes first. Were we to, its next beat could cost it our last messages.
        await any_of(self._closed, timeout=_GOODBYE_TIMEOUT)
        self.drop()

    def drop(self) -> None:
        self._writer.transport.abort()
        self._closed.set()

    async def _beat(self, timeout: float, still_trains: Callable[[], bool]) -> None:
        interval = min(timeout / 8, 5)
        # Silence is counted in beats, not by the clock, so a pause of our own accuses nobody.
        while self._silence <= timeout or still_trains():
            self.send(Beat())
            await asyncio.sleep(interval)
            self._silence += interval
        self._loss = f"it was silent for longer than host_timeout ({timeout:g} s)"
        self.drop()


class Hub:
    """The leader's end. It admits each peer once, from that peer's address, by the job's name."""

    def __init__(
        self,
        job: Job,
        addresses: Addresses,
        joined: Callable[[str], None],
        heard: Callable[[str, Message], None],
        gone: Callable[[str, str], None],
        still_trains: Callable[[], bool] = lambda: False,
    ) -> None:
        self._job = job
        self._addresses = addresses
        self._joined, self._heard, self._gone = joined, heard, gone
        self._still_trains = still_trains
        self._expected = set(job.peers[1:])
        self._connections: dict[str, Connection] = {}
        self._unadmitted: list[Connection] = []
        self._servers: list[asyncio.Server] = []
        self._warn_once = cache(log.warning)

    async def open(self) -> None:
        job, port = self._job, self._job.placement.control_port
        own = job.machine.interfaces.get(job.interface, "127.0.0.1")
        # On a host with several networks, the others may know it by another one.
        named = set(self._addresses[job.host]) & set(job.machine.interfaces.values())
        try:
            for address in {own} | named:
                self._servers.append(
                    await asyncio.start_server(self._accept, address, port, backlog=1024)
                )
        except OSError as error:
            raise JobError(
                f"The hosts' control channel cannot listen on {own}:{port}: {error.strerror}. "
                "End the program or the other job that uses this port."
            ) from None

    def broadcast(self, message: Message) -> None:
        encoded = messages.encode(message)
        for connection in self._connections.values():
            connection.send(encoded)

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        await asyncio.gather(*(connection.leave() for connection in self._connections.values()))

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        address = (writer.get_extra_info("peername") or [""])[0]
        self._unadmitted.append(connection)
        if len(self._unadmitted) > _MOST_UNADMITTED:
            self._unadmitted[-_MOST_UNADMITTED - 1].drop()
        try:
            host = self._admit(await connection.hello(), address)
        except _BROKEN:
            connection.drop()
            return
        finally:
            self._unadmitted.remove(connection)
        connection.send(Hello(self._job.name, self._job.host))
        self._connections[host] = connection
        self._joined(host)
        loss = await connection.serve(
            lambda message: self._heard(host, message),
            self._job.settings.host_timeout,
            self._still_trains,
        )
        del self._connections[host]
        self._gone(host, loss)

    def _admit(self, hello: Hello, address: str) -> str:
        if hello.host not in self._expected or address not in self._addresses[hello.host]:
            raise ProtocolError("a stranger")
        if hello.job != self._job.name:
            self._warn_once("Refused %s: its job name is not %r.", hello.host, self._job.name)
            raise ProtocolError("another job")
        self._expected.remove(hello.host)
        return hello.host


async def dial(job: Job, addresses: Addresses) -> Connection:
    """Try until the leader admits this host."""
    leader = job.peers[0]
    delays = pauses()
    while True:
        for address in addresses[leader]:
            with suppress(*_BROKEN):
                opening = asyncio.open_connection(address, job.placement.control_port)
                connection = Connection(*await asyncio.wait_for(opening, _HELLO_TIMEOUT))
                connection.send(Hello(job.name, job.host))
                with suppress(*_BROKEN):
                    if await connection.hello() == Hello(job.name, leader):
                        return connection
                connection.drop()
        await asyncio.sleep(next(delays))
