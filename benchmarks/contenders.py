"""The same job under each launcher."""

from pathlib import Path

from harness import dropin

# Environments that scripts/bench has made, by name.
VENVS = {"incumbent": Path(".venvs/incumbent").absolute()}
# `marks` comes last, as it ends the opening imports and spares later ones their collections.
ALL_REDUCE = """
    import os, time, torch, torch.distributed as dist, marks
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    marks.mark("reduced" + os.environ["TORCHELASTIC_RESTART_COUNT"], time.monotonic())
"""


def prepare(cluster, who, script, hosts=1, ranks=1, runner="torchrun", **settings):
    if who == "warm":
        settings["warm_start"] = True
    job = cluster.prepare(script, hosts=hosts, ranks=ranks, runner=runner, settings=settings)
    for index, host in enumerate(job.hosts):
        if who == "incumbent":
            host.command = [str(VENVS["incumbent"] / "bin/train")]
            host.env["SAGEMAKER_TRAINING_MODULE"] = "sagemaker_pytorch_container.training:main"
            host.env["PATH"] = f"{VENVS['incumbent']}/bin:{host.env['PATH']}"
        elif who in ("torchrun", "dropin"):
            launcher = dropin.OURS if who == "dropin" else dropin.REAL
            host.command = [*launcher, f"--nnodes={hosts}", f"--node-rank={index}"]
            host.command += [f"--nproc-per-node={ranks}", "--master-addr=algo-1"]
            host.command += ["--master-port=7777", "/opt/ml/code/train.py"]
        host.env["GLOO_SOCKET_IFNAME"] = "eth0"
    return job
