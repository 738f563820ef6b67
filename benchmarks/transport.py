"""The control channel with many hosts: python benchmarks/transport.py

The real coordinator and transport, on loopback. The leader has a process to itself, under the usual
soft limit of 1,024 descriptors. Its followers share another, and their supervisors do no work.
"""

import asyncio
import multiprocessing
import resource
import socket
import statistics
import time

from trainlaunch.coordinator import events
from trainlaunch.coordinator.events import HostConfig, Started
from trainlaunch.coordinator.machine import State, advance
from trainlaunch.coordinator.messages import Begin, Done, Halt, Trouble
from trainlaunch.coordinator.phases import LAUNCH, PREPARE, Outline
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.endpoint import Endpoint
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.job.settings import Settings

SIZES = (100, 300, 1000)
RUNS = 7
TRACEBACK = '  File "/opt/ml/code/train.py", line 88, in load_shard\n' * 40


class LightSupervisor:
    def __init__(self, host, hosts, endpoint):
        terms = HostConfig(host, hosts, Settings())
        self.host, self.endpoint, self.state = host, endpoint, State.initial(terms)
        self.events = asyncio.Queue()
        self.channel = Channel(terms, self.events.put_nowait)
        self.joined, self.launched, self.halted = (asyncio.Event() for _ in range(3))
        self.tasks = []

    async def run(self, listening=None):
        post = self.events.put_nowait
        post(Started())
        while True:
            self.state, given = advance(self.state, await self.events.get())
            for order in given:
                match order:
                    case events.Connect() if listening:
                        await self.channel.listen(self.endpoint)
                        listening.set()
                    case events.Connect():
                        self.tasks.append(asyncio.create_task(self.channel.dial(self.endpoint)))
                    case events.Send(message, to):
                        self.channel.send(message, to)
                    case Begin(phase) if phase.name == LAUNCH:
                        self.launched.set()
                    case Begin(phase) if phase.name == PREPARE:
                        self.joined.set()
                        post(Done(phase.number, launches=(Outline("train"),)))
                    case Begin(phase):
                        post(Done(phase.number))
                    case Halt(phase):
                        self.halted.set()
                        post(Done(phase, exits=(RankExit(0, self.host, 143, terminated=True),)))
                    case events.Finish(verdict):
                        return verdict


def lead(hosts, endpoint, listening):
    async def run():
        agent = LightSupervisor(hosts[0], hosts, endpoint)
        await agent.run(listening)
        await agent.channel.leave()

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_descriptors()))
    asyncio.run(run())


async def follow(hosts, endpoint):
    """Seconds until all have joined; and from a failure until all know of it, and have ended."""
    agents = [LightSupervisor(host, hosts, endpoint) for host in hosts[1:]]

    async def until_all(name):
        for agent in agents:
            await getattr(agent, name).wait()
        return time.perf_counter()

    start = time.perf_counter()
    running = asyncio.gather(*(agent.run() for agent in agents))
    joined = await until_all("joined")
    failed = await until_all("launched")
    cause = Cause("ValueError: shard 17 is corrupt", hosts[-1], len(hosts), detail=TRACEBACK)
    agents[-1].events.put_nowait(Trouble(agents[-1].state.phase.number, cause))
    halted = await until_all("halted")
    verdicts = await running
    ended = time.perf_counter()
    assert {verdict.cause for verdict in verdicts} == {cause}
    await asyncio.gather(*(task for agent in agents for task in agent.tasks))
    return joined - start, halted - failed, ended - failed


def most_descriptors():
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def measure(size):
    hosts = tuple(f"algo-{number + 1}" for number in range(size))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = Endpoint("bench", port, {host: ["127.0.0.1"] for host in hosts}, ["127.0.0.1"])
    listening = multiprocessing.Event()
    leader = multiprocessing.Process(target=lead, args=(hosts, endpoint, listening))
    leader.start()
    listening.wait()
    seconds = asyncio.run(follow(hosts, endpoint))
    leader.join()
    return seconds


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors(),) * 2)
    runs = [[measure(size) for size in SIZES] for _ in range(RUNS)]
    print("| Hosts | Join, ms | First cause everywhere, ms | Verdict everywhere, ms |")
    print("|---|---|---|---|")
    medians = [
        [statistics.median(run[row][column] for run in runs) for column in range(3)]
        for row in range(len(SIZES))
    ]
    for size, row in zip(SIZES, medians, strict=True):
        print(f"| {size:,} | " + " | ".join(f"{seconds * 1000:.0f}" for seconds in row) + " |")
    ratios = (f"{most / least:.1f}" for least, most in zip(medians[0], medians[-1], strict=True))
    print(f"| {SIZES[-1]:,} against {SIZES[0]} | " + " | ".join(ratios) + " |")


if __name__ == "__main__":
    main()
