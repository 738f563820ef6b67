"""The leader's CPU time at 8,000 ranks: PYTHONPATH=test python benchmarks/leader_load.py

The real control channel on loopback, with its heartbeats, and the real comparison, log and record.
All followers share another process, and send the reports of generated ranks. One of those is slow.
"""

import asyncio
import logging
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from harness import generated

from trainlaunch.coordinator.events import Heard, HostConfig
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.endpoint import Endpoint
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import Settings
from trainlaunch.metrics.aggregator import report_interval
from trainlaunch.runners.plan import TRAINING
from trainlaunch.supervisor.loop import RECORD_EVERY
from trainlaunch.supervisor.notifier import Notifier
from trainlaunch.supervisor.progress import Progress
from trainlaunch.supervisor.record_writer import RecordWriter

HOSTS = tuple(f"algo-{number + 1}" for number in range(1000))
RANKS, SLOW_HOST, ROUNDS = 8, 617, 5
STEP = 0.2
INTERVAL = report_interval(len(HOSTS))


def generate():
    """For each round, the reports of a host with a slow rank and of two without."""
    job = generated.Job(0, hosts=3, ranks=RANKS, step=STEP).launch()
    job.report = lambda *_: None
    for rank in job.ranks:
        rank.gpu = generated.gpu(0.7)
    for _ in range(ROUNDS + 1):
        job.train(round(INTERVAL / STEP), lambda _, rank: {"input": 0.3 * STEP * (rank == 3)})
        yield [job.metrics(host) for host in job.hosts]


def renumbered(metrics, host):
    """Only the job's first ranks send the moments of their samples."""
    paired = {} if host == 0 else {"moments": (), "waiting_moments": ()}
    windows = (replace(it, rank=host * RANKS + it.rank % RANKS, **paired) for it in metrics.windows)
    return replace(metrics, windows=tuple(windows))


async def follow(endpoint, rounds):
    async def host(index):
        channel = Channel(HostConfig(HOSTS[index], HOSTS, Settings()), lambda _: None)
        link = asyncio.create_task(channel.dial(endpoint))
        await asyncio.sleep(INTERVAL * index / len(HOSTS) + 5)
        for reports in rounds:
            channel.send(renumbered(reports[0 if index == SLOW_HOST else 1 + index % 2], index))
            await asyncio.sleep(INTERVAL)
        await link

    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    await asyncio.gather(*map(host, range(1, len(HOSTS))))


async def lead(endpoint, folder):
    job = SimpleNamespace(
        name="job",
        host=HOSTS[0],
        hosts=HOSTS,
        peers=HOSTS,
        instance_type="",
        warnings=(),
        settings=Settings(),
        age=0.0,
        machine=SimpleNamespace(gpus=0),
        paths=SimpleNamespace(kept=folder, make_folder=lambda path: path.mkdir(exist_ok=True)),
    )
    writer = RecordWriter(job, Redactor())
    progress = Progress(job, print, writer, Redactor(), Notifier(job, None, int))
    heard = []

    def post(event):
        if isinstance(event, Heard):
            heard.append(event.host)
            progress.hear(event.host, event.message)

    await Channel(HostConfig(HOSTS[0], HOSTS, Settings()), post).listen(endpoint)
    progress.start()
    progress.begin_launch(SimpleNamespace(stage=TRAINING, code_folder=str(folder)), 1)
    await asyncio.sleep(INTERVAL + 5)
    start, cpu, before = time.monotonic(), time.process_time(), len(heard)
    while time.monotonic() < start + ROUNDS * INTERVAL:
        writer.write()
        await asyncio.sleep(RECORD_EVERY)
    share = (time.process_time() - cpu) / (time.monotonic() - start)
    size = next(folder.glob("*/*.json")).stat().st_size
    print(f"{len(heard) - before} reports of {RANKS} ranks in {ROUNDS * INTERVAL:g} s")
    print(f"The leader took {share:.1%} of a core. Its record has {size / 1000:.0f} kB.")
    print(f"The slow rank is {SLOW_HOST * RANKS + 3}.")


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = Endpoint("job", port, dict.fromkeys(HOSTS, ("127.0.0.1",)), ["127.0.0.1"])
    rounds = list(generate())
    followers = multiprocessing.Process(target=lambda: asyncio.run(follow(endpoint, rounds)))
    followers.start()
    loop = asyncio.new_event_loop()
    try:
        with tempfile.TemporaryDirectory() as folder:
            # Unlike `asyncio.run`, it does not cancel a thousand links, each with a complaint.
            loop.run_until_complete(lead(endpoint, Path(folder)))
    finally:
        followers.kill()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
