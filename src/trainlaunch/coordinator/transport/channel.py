"""A host's links. The leader listens, and admits each other host once."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from trainlaunch.background import pauses
from trainlaunch.coordinator.events import CannotListen, Event, HostConfig, LinkOpened
from trainlaunch.coordinator.messages import Message
from trainlaunch.coordinator.transport.connection import (
    BROKEN,
    HELLO_TIMEOUT,
    Connection,
    Hello,
    ProtocolError,
    encode,
)
from trainlaunch.coordinator.transport.endpoint import Endpoint
from trainlaunch.coordinator.transport.side_links import ExpectedLinks, outwait_leader
from trainlaunch.diagnose.cause import Cause

log = logging.getLogger("trainlaunch")

# Beyond one for each host, so many connections may owe their hello. Then the oldest is dropped.
_MOST_STRANGERS = 256
# The leader needs these for the pipes and sockets of its own ranks.
_OTHER_DESCRIPTORS = 64


class Channel:
    def __init__(
        self,
        config: HostConfig,
        post: Callable[[Event], None],
        still_trains: Callable[[], bool] = bool,
    ) -> None:
        """While `still_trains` is true, collectives complete, so a silent host must be alive."""
        self._config = config
        self._post = post
        self._still_trains = still_trains
        self._connections: dict[str, Connection] = {}
        self._servers: list[asyncio.Server] = []
        self._expected: set[str] = set()
        self._unadmitted: dict[Connection, None] = {}
        self._warn_once = cache(log.warning)
        # The leader has answered at this address.
        self._reached: tuple[Endpoint, str] | None = None
        self._side_links: ExpectedLinks | None = None

    async def listen(self, endpoint: Endpoint) -> None:
        hosts = self._config.hosts
        self._expected = set(hosts[1:])
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        if 0 <= most < len(hosts) + _OTHER_DESCRIPTORS:
            self._cannot_listen(
                f"The leader needs a descriptor for each of {len(hosts)} hosts, and may open only "
                f"{most}. Raise the container's hard limit on open files (ulimit -Hn)."
            )
            return
        serve = partial(
            asyncio.start_server,
            partial(self._accept, endpoint),
            backlog=len(hosts) + _MOST_STRANGERS,
        )
        if endpoint.bound_socket is not None:
            self._servers.append(await serve(sock=socket.socket(fileno=endpoint.bound_socket)))
            return
        for address in endpoint.own_addresses:
            try:
                server = await serve(address, endpoint.port)
            except OSError as error:
                self._cannot_listen(
                    f"The hosts' control channel cannot listen on {address}:{endpoint.port}: "
                    f"{error.strerror}. End the program or the other job that uses this port."
                )
                return
            self._servers.append(server)

    async def dial(self, endpoint: Endpoint) -> None:
        """Try until the leader admits this host, and then serve the link."""
        leader = self._config.leader
        # A host that ends by itself loses nothing by keeping a silent link.
        may_be_silent = self._still_trains if self._config.shares_fate else lambda: True
        for pause in pauses():
            for address in endpoint.addresses[leader]:
                if connection := await self._call(endpoint, address):
                    self._reached = endpoint, address
                    await self._serve(leader, connection, may_be_silent)
                    return
            await asyncio.sleep(pause)

    def send(self, message: Message, to: str | None = None) -> None:
        frame = encode(message)
        for host in self._connections if to is None else self._connections.keys() & {to}:
            self._connections[host].send(frame)

    def issue_ticket(self) -> str:
        """The leader lets each admitted host open one side link, with this ticket."""
        if self._side_links:
            self._side_links.close()
        self._side_links = ExpectedLinks(self._config.hosts[1:])
        return self._side_links.ticket

    async def side_links(self, ticket: str, patience: float) -> dict[str, socket.socket]:
        """Return blocking sockets by host. The leader gets one for each host, the others just one.

        The leader must not be the first to speak. Raise ConnectionError if a link is missing.
        """
        leader = self._config.leader
        if self._side_links:
            return await self._side_links.collect(patience)
        if not (self._reached and (connection := await self._call(*self._reached, ticket))):
            raise ConnectionError(f"{self._config.host} could not connect to {leader}")
        return {leader: outwait_leader(connection.detach(), patience)}

    async def leave(self) -> None:
        for server in self._servers:
            server.close()
        await asyncio.gather(*(connection.leave() for connection in self._connections.values()))

    def _cannot_listen(self, why: str) -> None:
        self._post(CannotListen(Cause(why, self._config.host)))

    async def _call(self, endpoint: Endpoint, address: str, ticket: str = "") -> Connection | None:
        config = self._config
        with suppress(*BROKEN):
            opening = asyncio.open_connection(address, endpoint.port)
            streams = await asyncio.wait_for(opening, HELLO_TIMEOUT)
            connection = Connection(*streams, config.settings.host_timeout)
            connection.send(encode(Hello(endpoint.job, config.host, ticket, endpoint.token)))
            with suppress(*BROKEN):
                if await connection.hello() == Hello(endpoint.job, config.leader):
                    return connection
            connection.drop()
        return None

    async def _accept(
        self, endpoint: Endpoint, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        config = self._config
        connection = Connection(reader, writer, config.settings.host_timeout)
        address = (writer.get_extra_info("peername") or [""])[0]
        self._unadmitted[connection] = None
        if len(self._unadmitted) > len(config.hosts) + _MOST_STRANGERS:
            oldest = next(iter(self._unadmitted))
            del self._unadmitted[oldest]
            oldest.drop()
        try:
            hello = await connection.hello()
            if hello.ticket:
                self._admit_side_link(endpoint, hello, address, connection)
                return
            host = self._admit(endpoint, hello, address)
        except BROKEN:
            connection.drop()
            return
        finally:
            self._unadmitted.pop(connection, None)
        connection.send(encode(Hello(endpoint.job, config.host)))
        await self._serve(host, connection, self._still_trains)

    def _admit(self, endpoint: Endpoint, hello: Hello, address: str) -> str:
        if hello.host not in self._expected or not endpoint.admits(
            hello.host, address, hello.token
        ):
            raise ProtocolError("a stranger")
        if hello.job != endpoint.job:
            self._warn_once("Refused %s: its job name is not %r.", hello.host, endpoint.job)
            raise ProtocolError("another job")
        self._expected.remove(hello.host)
        return hello.host

    def _admit_side_link(
        self, endpoint: Endpoint, hello: Hello, address: str, connection: Connection
    ) -> None:
        is_member = hello.host in self._connections and endpoint.admits(
            hello.host, address, hello.token
        )
        expected = self._side_links
        if not (is_member and hello.job == endpoint.job and expected and expected.awaits(hello)):
            raise ProtocolError("a stranger")
        connection.send(encode(Hello(endpoint.job, self._config.host)))
        expected.add(hello.host, connection.detach())

    async def _serve(
        self, host: str, connection: Connection, is_known_alive: Callable[[], bool]
    ) -> None:
        self._connections[host] = connection
        self._post(LinkOpened(host))
        await connection.serve(host, self._post, is_known_alive)
        del self._connections[host]
