"""The definitions of busy and of writing, on real processes."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from trainlaunch.hardware import counters
from trainlaunch.hardware.load import Load
from trainlaunch.process import busy as writing
from trainlaunch.process.busy import RateSampler, busiest_thread

LOOP = """\
import os, socket, sys, time
server = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(server.getsockname())
far, _ = server.accept()
file = open("file", "wb", buffering=0)
print(flush=True)
while True:
    {}
"""
# It does as it is told, line by line, and answers when it has.
OBEDIENT = "import sys\nfor line in sys.stdin: exec(line), print(flush=True)"


@contextmanager
def running(code, folder):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, stdin=pipe, stdout=pipe
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def is_busy(folder, work, load_reader=None):
    async def sample(pid):
        sampler = RateSampler([pid], load_reader)
        await sampler.sample()
        await asyncio.sleep(0.5)  # The span over which the rates are taken.
        return await sampler.sample()

    with running(LOOP.format(work), folder) as child:
        child.stdout.readline()
        return asyncio.run(sample(child.pid)).is_busy


@pytest.mark.parametrize(
    ("work", "busy"),
    [
        ("pass", True),
        ("file.write(bytes(20_000)), time.sleep(0.05)", True),
        ("near.sendall(bytes(20_000)), far.recv(99_999), time.sleep(0.05)", True),
        ("file.write(b'a line'), near.sendall(b'ping'), time.sleep(0.2)", False),
    ],
    ids=["computes", "writes", "sends", "ticks"],
)
def test_what_is_busy(tmp_path, work, busy):
    assert is_busy(tmp_path, work) == busy


@pytest.mark.parametrize(
    ("threads", "cores"),
    [([(0.1, 0.3)] * 8, 0.1), ([(0.1, 0.1), (0.2, 0.8)], 1.0), ([(0.5, 0.0)], 0.5)],
    ids=["threads that want the GIL", "a crowded host", "a thread that computes"],
)
def test_the_busiest_thread(threads, cores):
    later = counters.Usage(1.0, threads=dict(enumerate(threads)))
    assert busiest_thread(counters.Usage(0.0), later) == cores


@pytest.mark.parametrize("has_it_open", [True, False])
def test_a_device_that_computes_counts_for_those_that_have_it_open(
    tmp_path, monkeypatch, has_it_open
):
    monkeypatch.setattr(counters, "_DEVICES", (str(tmp_path / "file"),) * has_it_open)
    load_reader = SimpleNamespace(read=lambda: [Load(busy=True, moves_memory=True, used=1)])
    assert is_busy(tmp_path, "time.sleep(9)", load_reader) == has_it_open


@pytest.mark.parametrize(
    ("statements", "pause", "writes"),
    [
        (["file.write(bytes(200_000))"] * 30, 0.1, True),
        (["file.write(bytes(50_000))"] * 30, 0.1, False),
        (["file.write(bytes(50_000_000))", "pass"], 4, True),
        (["file.write(bytes(50_000_000))", "pass", "pass", "pass"], 4, False),
        (["file.write(bytes(50_000_000)), file.close()", "pass"], 3, False),
        (["pass", "pass", "new = open('new', 'wb')"], 3, True),
    ],
    ids=["2 MB/s", "0.5 MB/s", "a pause", "a long pause", "closed", "just opened"],
)
def test_what_is_writing(tmp_path, monkeypatch, statements, pause, writes):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(writing, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def do(statement):
        child.stdin.write(f"{statement}\n".encode())
        child.stdin.flush()
        child.stdout.readline()

    with running(OBEDIENT, tmp_path) as child:
        do("file = open('file', 'wb', buffering=0)")
        rate = writing.WriteRate(psutil.Process(child.pid))
        for statement in statements:
            do(statement)
            clock.now += pause
            found = rate.update()
    assert found == writes
