"""Finds out where the leader listens, and from which addresses the other hosts will call."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from trainlaunch.background import in_background, pauses
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job

log = logging.getLogger("trainlaunch")

Addresses = dict[str, list[str]]
_REMINDER = 10
_AT_ONCE = 32


@dataclass(frozen=True)
class Endpoint:
    job: str
    port: int
    addresses: Addresses
    # The leader listens on these addresses, or else on a socket that is bound already.
    own_addresses: Collection[str]
    bound_socket: int | None = None
    # If there is a token, it admits a host whatever address that calls from.
    token: str = field(default="", repr=False)

    @classmethod
    def of(cls, job: Job, addresses: Addresses) -> "Endpoint":
        placement, interfaces = job.placement, job.machine.interfaces
        # On a host with several networks, the others may know it by another than the job's.
        named = set(addresses.get(job.host, ())) & set(interfaces.values())
        own = {interfaces.get(job.interface, "127.0.0.1"), *named}
        port = placement.control_port
        return cls(job.name, port, addresses, own, placement.bound_socket, placement.token)

    def admits(self, host: str, address: str, token: str) -> bool:
        if self.token:
            return token.isascii() and secrets.compare_digest(token, self.token)
        return address in self.addresses[host]


async def resolve_hosts(job: Job) -> Addresses:
    """Wait up to `join_timeout` for every name, as a host's name appears only once it is up."""
    if (known := job.placement.addresses) is not None:
        return {host: [address] for host, address in known.items()}
    in_studio = job.environ.get("SM_STUDIO_LOCAL_MODE", "").lower() == "true"
    if in_studio or job.placement.local_run:
        return {host: ["127.0.0.1"] for host in job.hosts}
    found: Addresses = {}
    slots = asyncio.Semaphore(_AT_ONCE)

    async def resolve(host: str) -> None:
        for pause in pauses():
            async with slots:
                addresses = await in_background(partial(_addresses, host))
            if addresses:
                found[host] = addresses
                return
            await asyncio.sleep(pause)

    def missing() -> str:
        return name_hosts([host for host in job.hosts if host not in found])

    timeout = job.settings.join_timeout
    notice = asyncio.get_running_loop().call_later(
        _REMINDER, lambda: log.info("Waiting for these names to resolve: %s.", missing())
    )
    try:
        await asyncio.wait_for(asyncio.gather(*map(resolve, job.hosts)), timeout)
    except asyncio.TimeoutError:
        raise JobError(
            f"These host names did not resolve within join_timeout ({timeout:g} s): {missing()}. "
            "Check that the hosts started, and the DNS settings of the job's network."
        ) from None
    finally:
        notice.cancel()
    return found


def _addresses(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, socket.AF_INET, socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in found]
