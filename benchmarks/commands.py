"""Times each command on a small and a large input: PYTHONPATH=test python benchmarks/commands.py

`reading.py` has `status` and `report` on jobs of many ranks. Names on the command line choose rows.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pages.jobs import running, stored

RUNS = 3
TRAINLAUNCH = str(Path(sys.executable).with_name("trainlaunch"))


def lay_out(folder, *, files, jobs, gigabytes, hyperparameters):
    """Make a code folder, a --log-dir of many jobs, and the output archive of one."""
    for number in range(files):
        path = folder / f"code/data/{number // 100}/{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(1024))
    (folder / "code/train.py").write_text("")
    values = {f"option_{number}": list(range(number % 20)) for number in range(hyperparameters)}
    (folder / "hyperparameters.json").write_text(json.dumps(values))
    (record,) = running(1, 8, has_gpus=True)
    for number in range(jobs):
        stored(folder / f"logs/{number}/trainlaunch", [replace(record, started=1e9 + number)])
    stored(folder / "output/trainlaunch", [record])
    with (folder / "output/predictions").open("wb") as file:
        file.writelines(os.urandom(2**20) for _ in range(int(gigabytes * 1024)))
    pack = "tar", "-I", "gzip -1", "-cf", "../output.tar.gz", "predictions", "trainlaunch"
    subprocess.run(pack, cwd=folder / "output", check=True)


def commands(hosts, planned):
    job = "code/train.py --hyperparameters hyperparameters.json"
    return {
        "help": "--help",
        "bundle": "bundle trainlaunch.pyz",
        "doctor": "doctor",
        "plan": f"plan {job} --hosts {planned} --instance-type ml.p5.48xlarge",
        "run": f"run {job} --hosts {hosts} --runner process",
        "separate-disks": f"run {job} --hosts {hosts} --runner process --separate-disks",
        "torchrun": f"torchrun --standalone --nproc-per-node {hosts} --log-dir new code/train.py",
        "status": "status logs",
        "report": "report output.tar.gz",
    }


def seconds(line, folder):
    env = {**os.environ, "XDG_STATE_HOME": str(folder)}
    start = time.monotonic()
    done = subprocess.run([TRAINLAUNCH, *line.split()], cwd=folder, env=env, capture_output=True)
    # `doctor` exits with 1 if it has found a fault in this machine.
    assert done.returncode <= (line == "doctor"), done.stderr.decode()
    return time.monotonic() - start


with tempfile.TemporaryDirectory() as name:
    small, large = Path(name, "small"), Path(name, "large")
    lay_out(small, files=1, jobs=1, gigabytes=0, hyperparameters=3)
    lay_out(large, files=20_000, jobs=3000, gigabytes=1, hyperparameters=100)
    inputs = (small, commands(1, 1)), (large, commands(8, 256))
    print(f"{'':15}{'small':>9}{'large':>9}")
    for row in sys.argv[1:] or commands(1, 1):
        times = [[seconds(lines[row], folder) for _ in range(RUNS)] for folder, lines in inputs]
        print(f"{row:15}" + "".join(f"{statistics.median(it):7.2f} s" for it in times), flush=True)
