"""Further connections to the first host's port, so that bulk data never delays a heartbeat."""

import asyncio
import secrets
import socket
from collections.abc import Sequence

from trainlaunch.background import any_of
from trainlaunch.coordinator.transport.wire import Hello
from trainlaunch.diagnose.wording import name_hosts

_KEEPALIVE_INTERVAL = 5


class Arrivals:
    """The side links that one ticket admits: one from each of `hosts`."""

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
