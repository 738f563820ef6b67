"""Checks, once on each host, that all hosts reach MASTER_PORT and each other over TCP.

This comes before the ranks start, because a launcher or a back end that meets a blocked link waits
for many minutes, and then fails on the wrong host. It does not import torch, so it is quick.
"""

import asyncio
import json
import os
import socket
from contextlib import suppress
from typing import Any

from trainlaunch.stages.preflight import results
from trainlaunch.stages.preflight.contract import PreflightConfig, PreflightError, fail

# TCP sends a lost SYN again after 1, 3 and 7 s.
_LINK_TIMEOUT = 10.0
# The payload fills several packets, since a wrong MTU lets only small ones through.
_PAYLOAD = bytes(2**15)
_AT_ONCE = 256
_LOOPBACK = "127.0.0.1"
_LINE_LIMIT = 2**22

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def main() -> None:
    try:
        # `asyncio.run` would close our connections, and the other hosts must not see that before
        # this one has reported the fault.
        asyncio.new_event_loop().run_until_complete(
            NetworkCheck(PreflightConfig.from_arguments()).check()
        )
    except PreflightError as fault:
        fail(fault)
    os._exit(0)


class NetworkCheck:
    """One host's part in the check.

    Each host runs an echo server, and tells the leader its port. The leader sends everyone all the
    ports. Each host then calls every other, and reports its errors to the leader.
    """

    def __init__(self, config: PreflightConfig) -> None:
        self._config = config
        self._host = config.host
        self._master = os.environ["MASTER_ADDR"]
        self._port = int(os.environ["MASTER_PORT"])
        self._addresses = dict(zip(config.hosts, config.addresses, strict=True))

    async def check(self) -> None:
        server = await asyncio.start_server(_echo, self._own_address(), 0, backlog=4096)
        port = server.sockets[0].getsockname()[1]
        await (self._lead if self._host == self._config.hosts[0] else self._follow)(port)

    def _own_address(self) -> str:
        """Return the address to listen on. In a local run, all hosts are this machine."""
        return _LOOPBACK if set(self._config.addresses) == {_LOOPBACK} else "0.0.0.0"

    async def _lead(self, own_port: int) -> None:
        hosts, timeout = self._config.hosts, self._config.timeout
        ports = {self._host: own_port}
        followers: dict[str, Stream] = {}
        complete = asyncio.Event()

        async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError, ValueError, TypeError, asyncio.CancelledError):
                host, port = await _receive((reader, writer))
                if host in hosts and host not in ports:
                    ports[host], followers[host] = int(port), (reader, writer)
                    if len(ports) == len(hosts):
                        complete.set()

        try:
            server = await asyncio.start_server(
                admit, self._own_address(), self._port, backlog=4096, limit=_LINE_LIMIT
            )
        except OSError as error:
            what = f"{self._host} cannot listen on MASTER_PORT {self._port}: {_why(error)}."
            raise PreflightError(what, "Set MASTER_PORT to a free port.", self._host) from None
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(complete.wait(), timeout)
        server.close()
        if absent := [host for host in hosts if host not in ports]:
            raise results.absent_hosts(hosts, absent, self._port, timeout)
        for stream in followers.values():
            _send(stream, ports)
        found = {self._host: await self._call_all(ports)}
        for host, stream in followers.items():
            found[host] = await self._receive_from(host, stream)
        errors = {(host, other): why for host in hosts for other, why in found[host].items()}
        if errors:
            raise results.broken_links(errors)
        for stream in followers.values():
            _send(stream, "passed")
            await stream[1].drain()

    async def _follow(self, own_port: int) -> None:
        # Wait longer than the leader, which knows all the missing hosts and so should report first.
        timeout, leader = self._config.timeout + _LINK_TIMEOUT, self._config.hosts[0]
        try:
            stream = await asyncio.wait_for(self._connect_to_leader(), timeout)
        except asyncio.TimeoutError:
            pair = [leader, self._host]
            raise results.absent_hosts(pair, pair[1:], self._port, timeout) from None
        _send(stream, [self._host, own_port])
        _send(stream, await self._call_all(await self._receive_from(leader, stream)))
        await self._receive_from(leader, stream)

    async def _connect_to_leader(self) -> Stream:
        pause = 0.01
        while True:
            with suppress(OSError):
                return await self._connect(self._master, self._port)
            await asyncio.sleep(pause := min(1, pause * 1.2))

    async def _connect(self, address: str, port: int) -> Stream:
        return await asyncio.open_connection(
            address, port, family=socket.AF_INET, limit=_LINE_LIMIT
        )

    async def _receive_from(self, host: str, stream: Stream) -> Any:
        try:
            return await _receive(stream)
        except (OSError, ValueError):
            # That host has failed or was stopped. Give its supervisor time to say why.
            await asyncio.sleep(_LINK_TIMEOUT)
            what = f"{host} left in the middle of the network check."
            raise PreflightError(what, "Look in that host's log.", host) from None

    async def _call_all(self, ports: dict[str, int]) -> dict[str, str]:
        slots = asyncio.Semaphore(_AT_ONCE)
        errors = {}

        async def exchange(host: str) -> None:
            reader, writer = await self._connect(self._addresses[host], ports[host])
            try:
                writer.write(_PAYLOAD)
                await reader.readexactly(len(_PAYLOAD))
            finally:
                writer.close()

        async def call(host: str) -> None:
            async with slots:
                try:
                    await asyncio.wait_for(exchange(host), _LINK_TIMEOUT)
                except asyncio.TimeoutError:
                    errors[host] = f"no answer in {_LINK_TIMEOUT:g} s"
                except (OSError, EOFError) as error:
                    errors[host] = _why(error)

        await asyncio.gather(*(call(host) for host in ports if host != self._host))
        return {host: errors[host] for host in self._config.hosts if host in errors}


def _send(stream: Stream, message: object) -> None:
    stream[1].write(json.dumps(message).encode() + b"\n")


async def _receive(stream: Stream) -> Any:
    return json.loads(await stream[0].readline())


async def _echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, EOFError):
        writer.write(await reader.readexactly(len(_PAYLOAD)))
    writer.close()


def _why(error: Exception) -> str:
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else str(error)
