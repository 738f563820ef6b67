"""Jobs whose hosts run a torchrun command line, and have no SageMaker job to read."""

import re
import shutil

from harness import needs
from harness.cluster import BIN

OURS = [str(BIN / "trainlaunch"), "torchrun"]
REAL = [str(BIN / "torchrun")]
# As in AWS's Slurm samples, it has no port. The store's host is not that of rank 0.
C10D = ["--rdzv_backend=c10d", "--rdzv_endpoint=algo-2", "--rdzv_id=4711"]


def prepare(cluster, script, *options, hosts=1, **layout):
    """`train.py` comes after `options`. The working directory is the code folder."""
    needs.check(not cluster.plain, "hosts made of namespaces")
    command = [*OURS, f"--nnodes={hosts}", *options, "train.py"]
    job = cluster.prepare(script, hosts=hosts, command=command, **layout)
    for host in job.hosts:
        shutil.rmtree(host.base / "input")
        host.cwd = host.seen_base / "code"
        del host.env["TRAINING_JOB_NAME"]
    return job


def last_words(host):
    """The reason, as the log ends with it, without the line about the report."""
    reason = host.stderr.decode().rpartition("trainlaunch: error: ")[2]
    return re.sub(r"(?m)^  .*For more, run: .*\n", "", reason)
