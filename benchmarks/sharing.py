"""Sharing a checkpoint before a restart, against a plain copy over the same link.

Usage, as root: PYTHONPATH=test python benchmarks/sharing.py [--runs N] [--gigabytes G]
Two hosts made of namespaces, each with its own checkpoint folder.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from harness import Cluster, sandbox
from harness.cluster import ANY_LAUNCHER

SCRIPT = """
    import os, marks
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        marks.mark("resumed")
    elif marks.RANK == 0:
        marks.mark("up")
        marks.await_marks("go")
        raise ValueError
    marks.forever()
"""
# What `cat FILE | nc` does, at its best: sendfile, and no check of what arrives.
SEND = """
import socket, sys
with socket.create_server(("", 7000)) as server, open(sys.argv[1], "rb") as file:
    print(flush=True)
    server.accept()[0].sendfile(file)
"""
RECEIVE = """
import shutil, socket, sys, time
start = time.monotonic()
with socket.create_connection((sys.argv[2], 7000)) as link, open(sys.argv[1], "wb") as file:
    shutil.copyfileobj(link.makefile("rb"), file, 2**20)
print(time.monotonic() - start)
"""


def plain_copy(job, original, copy):
    send = [*job[0].namespace.enter, sys.executable, "-c", SEND, original]
    with subprocess.Popen(send, stdout=subprocess.PIPE) as sender:
        sender.stdout.readline()
        receive = (sys.executable, "-c", RECEIVE, copy, job.network.addresses["algo-1"])
        seconds = float(job[1].namespace.run(*receive, capture_output=True).stdout)
    assert copy.stat().st_size == original.stat().st_size
    copy.unlink()
    return seconds


def peak_memory(job):
    statuses = (Path(f"/proc/{host.processes()[0].pid}/status") for host in job.hosts)
    return max(int(re.search(r"VmHWM:\s*(\d+)", s.read_text())[1]) for s in statuses) / 1024


def measure(cluster, size, rate):
    settings = {"max_restarts": 1}
    job = cluster.prepare(
        SCRIPT, runner=ANY_LAUNCHER, hosts=2, settings=settings, separate_disks=True
    )
    if rate:
        limit = f"qdisc add dev eth0 root tbf rate {rate} burst 4m latency 50ms"
        job[0].namespace.run("tc", *limit.split())
    job.start().wait_for_marks("up")
    original, copy = (host.base / "checkpoints/model" for host in job.hosts)
    with original.open("wb") as file:
        for _ in range(size // 10**6):
            file.write(os.urandom(10**6))
    os.sync()
    # Not counted: the first copy pays for memory that the later ones reuse.
    plain_copy(job, original, copy)
    plain, before = plain_copy(job, original, copy), peak_memory(job)
    os.sync()
    job.mark("go")
    job.wait_for_marks("resumed", 2)
    subprocess.run(["cmp", original, copy], check=True)
    shared = float(re.search(r"Got 1 checkpoint file.* in ([\d.]+) s", job[1].log)[1])
    return plain, shared, shared / plain, before, peak_memory(job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=2)
    options = parser.parse_args()
    sandbox.enter()
    print("| Link | Plain copy | Sharing | Ratio | Supervisor's peak memory, before and after |")
    print("|---|---|---|---|---|")
    for link, rate in (("Unlimited", None), ("2 Gbit/s", "2gbit")):
        runs = []
        for _ in range(options.runs):
            with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
                runs.append(measure(cluster, int(options.gigabytes * 10**9), rate))
        plain, shared, ratio, before, after = map(statistics.median, zip(*runs, strict=True))
        memory = f"{before:.0f} and {after:.0f} MiB"
        print(f"| {link} | {plain:.1f} s | {shared:.1f} s | {ratio:.2f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
