"""Times `status` and `report` on generated records: PYTHONPATH=test python benchmarks/reading.py

Each host has 8 ranks and 8 GPUs, and its record is as full as a long job's.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pages.jobs import running, stored

COMMANDS = (
    ["status"],
    ["status", "--json"],
    ["report"],
    ["report", "--json"],
    ["report", "--html"],
)


def measure(command, folder):
    start = time.monotonic()
    line = [sys.executable, "-m", "trainlaunch", command[0], folder, *command[1:]]
    child = subprocess.Popen(line, stdout=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.monotonic() - start, usage.ru_maxrss / 1024


def write(folder, hosts):
    records = running(hosts, 8, stuck=1, has_gpus=True)
    stored(folder, [replace(it, updated=time.time() + 3600) for it in records])


for hosts in (1, 125, 1000):
    with tempfile.TemporaryDirectory() as name:
        # A child would inherit our peak of memory, so another process makes the records.
        if not (pid := os.fork()):
            write(Path(name), hosts)
            os._exit(0)
        os.waitpid(pid, 0)
        size = sum(file.stat().st_size for file in Path(name).iterdir())
        print(f"{8 * hosts} ranks, {size / 2**20:.1f} MiB of records")
        for command in COMMANDS:
            seconds, memory = zip(*(measure(command, name) for _ in range(3)), strict=True)
            print(
                f"  {' '.join(command):15}{statistics.median(seconds):5.2f} s{max(memory):5.0f} MiB"
            )
