"""Runs the scripts under examples/ as they are, on two hosts of one rank each."""

import re
import runpy
import shutil
from pathlib import Path

from harness.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
# A first compilation on a busy machine takes minutes.
PATIENCE = 280
# Not in the code folder, where a sitecustomize.py would turn warm start off.
FEWER_COLLECTIONS = {"PYTHONPATH": str(Path(__file__).with_name("site"))}


def script(name):
    return EXAMPLES / name / "train.py"


def definitions(name):
    return runpy.run_path(str(script(name)))


def prepare(cluster, name, *, files=None, env=None, hosts=2, **options):
    """As on SageMaker, each host has temporary and checkpoint folders of its own."""
    job = cluster.prepare(
        files={"train.py": script(name).read_bytes(), **(files or {})},
        hosts=hosts,
        runner="torchrun",
        env={"OMP_NUM_THREADS": "1", **FEWER_COLLECTIONS, **(env or {})},
        **options,
    )
    for host in job.hosts:
        (host.base / "tmp").mkdir()
        host.env.setdefault("TMPDIR", "/opt/ml/tmp")
        host.setup.append("umount /opt/ml/checkpoints")
    return job


def finish(job, code=0):
    wait_until(lambda: all(host.code is not None for host in job.hosts), job.logs, PATIENCE)
    return job.expect(code)


def losses(job):
    found = re.findall(r"^step=(\d+) loss=(\S+)", job[0].log, re.MULTILINE)
    return {int(step): float(loss) for step, loss in found}


def sync_checkpoints(earlier, later):
    """SageMaker merges all hosts' checkpoint folders in S3, and gives each new host the whole."""
    for source in earlier.hosts:
        for target in later.hosts:
            shutil.copytree(
                source.base / "checkpoints", target.base / "checkpoints", dirs_exist_ok=True
            )
