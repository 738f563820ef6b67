"""A host's links. The first host listens, and admits each other host once."""

import asyncio
import logging
import resource
import secrets
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from trainlaunch.background import pauses
from trainlaunch.coordinator.events import CannotListen, Event, LinkOpened
from trainlaunch.coordinator.messages import Message
from trainlaunch.coordinator.terms import Terms
from trainlaunch.coordinator.transport.connection import BROKEN, HELLO_TIMEOUT, Connection
from trainlaunch.coordinator.transport.names import Addresses
from trainlaunch.coordinator.transport.side_links import Arrivals, outwait_leader
from trainlaunch.coordinator.transport.wire import Hello, ProtocolError, encode
from trainlaunch.diagnose.cause import Cause
from trainlaunch.job.job import Job

log = logging.getLogger("trainlaunch")

# Connections that have not said hello, beyond one for each host. With more, the oldest is dropped.
_MOST_STRANGERS = 256
# For the pipes and sockets of the leader's own ranks.
_OTHER_DESCRIPTORS = 64


@dataclass(frozen=True)
class Venue:
    """Where a job's hosts meet."""

    job: str
    port: int
    addresses: Addresses
    # The addresses that the first host listens on.
    own: Collection[str]
    # Or else its socket. Then a token admits a host, whatever address it comes from.
    door: int | None = None
    token: str = field(default="", repr=False)

    @classmethod
    def of(cls, job: Job, addresses: Addresses) -> "Venue":
        if job.gathering:
            invited = job.gathering.invitation
            return cls(job.name, invited.port, addresses, (), job.placement.door, invited.token)
        interfaces = job.machine.interfaces
        # On a host with several networks, the others may know it by another one.
        named = set(addresses[job.host]) & set(interfaces.values())
        own = {interfaces.get(job.interface, "127.0.0.1"), *named}
        return cls(job.name, job.placement.control_port, addresses, own)

    def vouches_for(self, hello: Hello, address: str) -> bool:
        if self.token:
            return hello.token.isascii() and secrets.compare_digest(hello.token, self.token)
        return address in self.addresses[hello.host]


class Channel:
    def __init__(
        self, terms: Terms, post: Callable[[Event], None], still_trains: Callable[[], bool] = bool
    ) -> None:
        """While `still_trains`, collectives complete, which proves that a silent host is there."""
        # Keep the link to the first host however long that is silent.
        self.patient = False
        self._terms = terms
        self._post = post
        self._still_trains = still_trains
        self._connections: dict[str, Connection] = {}
        self._servers: list[asyncio.Server] = []
        self._expected: set[str] = set()
        self._unadmitted: dict[Connection, None] = {}
        self._warn_once = cache(log.warning)
        # Where the first host has answered.
        self._way: tuple[Venue, str] | None = None
        self._arrivals: Arrivals | None = None

    async def listen(self, venue: Venue) -> None:
        hosts = self._terms.hosts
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
            asyncio.start_server, partial(self._accept, venue), backlog=len(hosts) + _MOST_STRANGERS
        )
        if venue.door is not None:
            self._servers.append(await serve(sock=socket.socket(fileno=venue.door)))
        for address in venue.own:
            try:
                server = await serve(address, venue.port)
            except OSError as error:
                self._cannot_listen(
                    f"The hosts' control channel cannot listen on {address}:{venue.port}: "
                    f"{error.strerror}. End the program or the other job that uses this port."
                )
                return
            self._servers.append(server)

    async def dial(self, venue: Venue, *, patient: bool = False) -> None:
        """Try until the first host admits this one, and then serve the link."""
        first = self._terms.hosts[0]
        self.patient = patient
        for pause in pauses():
            for address in venue.addresses[first]:
                if connection := await self._knock(venue, address):
                    self._way = venue, address
                    await self._serve(
                        first, connection, lambda: self.patient or self._still_trains()
                    )
                    return
            await asyncio.sleep(pause)

    def send(self, message: Message, to: str | None = None) -> None:
        frame = encode(message)
        for host in self._connections if to is None else self._connections.keys() & {to}:
            self._connections[host].send(frame)

    def issue_ticket(self) -> str:
        """On the first host: let each admitted host open one side link, for bulk data."""
        if self._arrivals:
            self._arrivals.close()
        self._arrivals = Arrivals(self._terms.hosts[1:])
        return self._arrivals.ticket

    async def side_links(self, ticket: str, patience: float) -> dict[str, socket.socket]:
        """Blocking sockets, by host: all others on the first host, and elsewhere the first.

        The others must speak first. Raise ConnectionError if a link is missing.
        """
        first = self._terms.hosts[0]
        if self._arrivals:
            return await self._arrivals.collect(patience)
        if not (self._way and (connection := await self._knock(*self._way, ticket))):
            raise ConnectionError(f"{self._terms.host} could not connect to {first}")
        return {first: outwait_leader(connection.detach(), patience)}

    async def leave(self) -> None:
        for server in self._servers:
            server.close()
        await asyncio.gather(*(connection.leave() for connection in self._connections.values()))

    def _cannot_listen(self, why: str) -> None:
        self._post(CannotListen(Cause(why, self._terms.host)))

    async def _knock(self, venue: Venue, address: str, ticket: str = "") -> Connection | None:
        terms = self._terms
        with suppress(*BROKEN):
            opening = asyncio.open_connection(address, venue.port)
            streams = await asyncio.wait_for(opening, HELLO_TIMEOUT)
            connection = Connection(*streams, terms.settings.host_timeout)
            connection.send(encode(Hello(venue.job, terms.host, ticket, venue.token)))
            with suppress(*BROKEN):
                if await connection.hello() == Hello(venue.job, terms.hosts[0]):
                    return connection
            connection.drop()
        return None

    async def _accept(
        self, venue: Venue, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        terms = self._terms
        connection = Connection(reader, writer, terms.settings.host_timeout)
        address = (writer.get_extra_info("peername") or [""])[0]
        self._unadmitted[connection] = None
        if len(self._unadmitted) > len(terms.hosts) + _MOST_STRANGERS:
            oldest = next(iter(self._unadmitted))
            del self._unadmitted[oldest]
            oldest.drop()
        try:
            hello = await connection.hello()
            if hello.ticket:
                self._admit_side_link(venue, hello, address, connection)
                return
            host = self._admit(venue, hello, address)
        except BROKEN:
            connection.drop()
            return
        finally:
            self._unadmitted.pop(connection, None)
        connection.send(encode(Hello(venue.job, terms.host)))
        await self._serve(host, connection, self._still_trains)

    def _admit(self, venue: Venue, hello: Hello, address: str) -> str:
        if hello.host not in self._expected or not venue.vouches_for(hello, address):
            raise ProtocolError("a stranger")
        if hello.job != venue.job:
            self._warn_once("Refused %s: its job name is not %r.", hello.host, venue.job)
            raise ProtocolError("another job")
        self._expected.remove(hello.host)
        return hello.host

    def _admit_side_link(
        self, venue: Venue, hello: Hello, address: str, connection: Connection
    ) -> None:
        is_member = hello.host in self._connections and venue.vouches_for(hello, address)
        arrivals = self._arrivals
        if not (is_member and hello.job == venue.job and arrivals and arrivals.awaits(hello)):
            raise ProtocolError("a stranger")
        connection.send(encode(Hello(venue.job, self._terms.host)))
        arrivals.add(hello.host, connection.detach())

    async def _serve(
        self, host: str, connection: Connection, is_known_alive: Callable[[], bool]
    ) -> None:
        self._connections[host] = connection
        self._post(LinkOpened(host))
        await connection.serve(host, self._post, is_known_alive)
        del self._connections[host]
