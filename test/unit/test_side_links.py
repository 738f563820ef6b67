"""Who may open a further connection to the leader's port."""

import asyncio
import socket
from dataclasses import replace

import pytest

from trainlaunch.coordinator.events import HostConfig
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.connection import Hello, encode
from trainlaunch.coordinator.transport.endpoint import Endpoint
from trainlaunch.job.settings import Settings


async def joined(hosts, work):
    """algo-2 has joined algo-1, and any other host has not."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = Endpoint("job", port, {host: ["127.0.0.1"] for host in hosts}, ["127.0.0.1"])
    events = asyncio.Queue()
    leader, follower = (
        Channel(HostConfig(h, hosts, Settings()), events.put_nowait) for h in hosts[:2]
    )
    await leader.listen(endpoint)
    dialling = asyncio.create_task(follower.dial(endpoint))
    await events.get(), await events.get()
    await work(leader, follower, port)
    await asyncio.gather(leader.leave(), follower.leave(), dialling)


@pytest.mark.parametrize("guess", ["", "wrong", "é"])
def test_with_a_token_nothing_else_admits_a_host(guess):
    async def work():
        door = socket.create_server(("127.0.0.1", 0))
        port, hosts, events = door.getsockname()[1], ("algo-1", "algo-2"), asyncio.Queue()
        endpoint = Endpoint(
            "job", port, dict.fromkeys(hosts, ("127.0.0.1",)), (), door.detach(), "right"
        )
        leader, follower = (
            Channel(HostConfig(h, hosts, Settings()), events.put_nowait) for h in hosts
        )
        await leader.listen(endpoint)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(encode(Hello("job", "algo-2", token=guess)))
        assert await reader.read() == b""
        writer.close()
        assert events.empty()
        dialling = asyncio.create_task(follower.dial(replace(endpoint, bound_socket=None)))
        assert {(await events.get()).host, (await events.get()).host} == set(hosts)
        await asyncio.gather(leader.leave(), follower.leave(), dialling)

    asyncio.run(work())


def test_a_ticket_admits_each_host_once():
    async def work(leader, follower, _):
        ticket = leader.issue_ticket()
        with (await follower.side_links(ticket, 30))["algo-1"] as far:
            with pytest.raises(ConnectionError, match="algo-2 could not connect to algo-1"):
                await follower.side_links(ticket, 30)
            far.sendall(b"first")
            with (await leader.side_links(ticket, 30))["algo-2"] as near:
                assert near.recv(9) == b"first"

    asyncio.run(joined(("algo-1", "algo-2"), work))


@pytest.mark.parametrize(
    ("job", "host", "ticket"),
    [
        ("job", "algo-2", "wrong"),
        ("job", "algo-2", "é"),
        ("other", "algo-2", None),
        ("job", "algo-3", None),
        ("job", "nobody", None),
    ],
)
def test_all_others_are_refused(job, host, ticket):
    async def work(leader, _, port):
        real = leader.issue_ticket()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(encode(Hello(job, host, ticket or real)))
        assert await reader.read() == b""
        writer.close()
        with pytest.raises(ConnectionError, match="algo-2, algo-3 did not connect"):
            await leader.side_links(real, 0)

    asyncio.run(joined(("algo-1", "algo-2", "algo-3"), work))
