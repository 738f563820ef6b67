"""Start and recovery of a job that imports frameworks and installs packages."""

import shlex
import shutil
import sys
import time
from pathlib import Path

from contenders import ALL_REDUCE, VENVS, prepare

HERE = Path(__file__).absolute().parent
WHEELS = Path(".venvs/wheels").absolute()
IMPORTS = """
    import lightning
    from transformers import Trainer
"""
READY = "The next attempt's ranks are ready"
DURATION, CRASH_EVERY = 600, 60


def restart(cluster, who):
    """The crash comes once the job has settled, as it would in an hour's training."""
    crash = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        while not (marks.RANK == 1 and (marks.SHARED / "crash.0").exists()):
            time.sleep(0.05)
            dist.all_reduce(torch.ones(1))
        marks.mark("crashed", time.monotonic())
        raise ValueError
    marks.forever()
    """
    job = prepare(cluster, who, IMPORTS + ALL_REDUCE + crash, 1, 2, max_restarts=1).start()
    job.wait_for_marks("reduced0", 2)
    if who == "warm":
        job[0].wait_for_log(READY)
    job.mark("crash")
    job.wait_for_marks("reduced1", 2)
    return max(job.marks("reduced1").values()) - job.marks("crashed")[1]


def install(cluster, who):
    """Each run installs into a layer of its own. uv is not in the image, and has no cache."""
    settings = {"installer": "uv", "preload": "torch"} if who == "warm" else {}
    job = prepare(cluster, who, IMPORTS + ALL_REDUCE + "    marks.forever()", 1, 2, **settings)
    host, image = job[0], VENVS.get(who, sys.prefix)
    shutil.copy(HERE / "five-packages.txt", host.base / "code/requirements.txt")
    for folder in ("layer", "work"):
        (host.root / folder).mkdir()
    layers = f"lowerdir={image},upperdir={host.root}/layer,workdir={host.root}/work"
    host.setup.append(f"mount -t overlay overlay -o {layers} {image}")
    host.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS)}
    start = time.monotonic()
    job.start().wait_for_marks("reduced0", 2)
    assert "in place of uv" not in host.log, host.log
    return max(job.marks("reduced0").values()) - start


def memory(cluster, restarts=1):
    script = IMPORTS + ALL_REDUCE + "    marks.forever()"
    job = prepare(cluster, "warm", script, 1, 2, max_restarts=restarts).start()
    job.wait_for_marks("reduced0", 2)
    if restarts:
        job[0].wait_for_log(READY)
    return sum(process.memory_full_info().pss for process in job[0].processes()) / 2**20


def disturbance(cluster, preload):
    """The worst case: a rank for each core, none of which ever waits."""
    steps = """
    batch, start, steps = torch.ones(512, 512), time.monotonic(), 0
    while time.monotonic() < start + 30:
        batch @ batch
        steps += 1
    marks.mark("ms", 30_000 / steps)
    """
    settings = {"max_restarts": 1, "preload": preload}
    job = prepare(cluster, "warm", IMPORTS + ALL_REDUCE + steps, 1, 2, **settings).start()
    return sum(job.wait_for_marks("ms", 2).marks("ms").values()) / 2


def goodput(cluster, who):
    """From the job's start, so the first attempt's start counts. A step done twice counts once."""
    script = (HERE / "crashing_trainer.py").read_text()
    job = prepare(cluster, who, script, 2, 1, max_restarts=1000)
    start = time.monotonic()
    for host in job.hosts:
        host.env |= {"CRASH_FROM": str(start), "CRASH_EVERY": str(CRASH_EVERY)}
        host.env["OMP_NUM_THREADS"] = "1"
        if who == "torchrun":
            host.command = ["sh", "-c", f"while :; do {shlex.join(host.command)}; done"]
    job.start()
    time.sleep(DURATION)
    lines = [line.split() for line in (job.shared / "steps").read_text().splitlines()]
    crashes = len(list(job.shared.glob("crash-*")))
    assert crashes == DURATION // CRASH_EVERY, job.logs()
    useful = 100 * sum({step: float(seconds) for step, seconds in lines}.values()) / DURATION
    return useful, 100 - useful
