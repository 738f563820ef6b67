"""Waits for host names to resolve."""

import asyncio
import logging
import socket
from functools import partial

from trainlaunch.background import in_background, pauses
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job

log = logging.getLogger("trainlaunch")

Addresses = dict[str, list[str]]
_REMINDER = 10
_AT_ONCE = 32


async def resolve_hosts(job: Job) -> Addresses:
    if met := job.gathering:
        return {host: [address] for host, address in zip(met.hosts, met.addresses, strict=False)}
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
