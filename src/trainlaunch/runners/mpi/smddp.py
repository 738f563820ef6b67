"""Plans the smddp runner: the mpi runner, set up for SageMaker's data parallel library.

A job also runs where that library is not installed.
"""

import shutil
from dataclasses import replace

from trainlaunch.runners.mpi import planner
from trainlaunch.runners.mpi.options import place_ranks, read_options
from trainlaunch.runners.plan import Plan, Request

_LAUNCHER = "smddprun"
_WHY = "the data parallel library needs it"


def plan(request: Request) -> Plan:
    job = request.job
    options = read_options(job.platform, "distributed_dataparallel_custom_mpi_options")
    counts = place_ranks(job, options, None)
    env = planner.environment(request, options)
    env.default("SAGEMAKER_INSTANCE_TYPE", job.instance_type, _WHY)
    if len(counts) > 1:
        env.set("SMDATAPARALLEL_USE_HOMOGENEOUS", "1", _WHY)
        env.set("SMDATAPARALLEL_SERVER_ADDR", env["MASTER_ADDR"], _WHY)
        env.port("SMDATAPARALLEL_SERVER_PORT", "7592", _WHY)
    else:
        env.set("SMDATAPARALLEL_USE_SINGLENODE", "1", _WHY)
    installed = shutil.which(_LAUNCHER, path=job.environ.get("PATH"))
    if not installed:
        env.warnings.append(
            f"{_LAUNCHER} is not installed, so the script runs without it. The nccl and gloo "
            "backends work; for the smddp backend, install smdistributed-dataparallel."
        )
    elif job.devices.efa:
        # The library opens EFA itself, so it does not get the defaults that NCCL's plugin sets.
        env.default("FI_PROVIDER", "efa", _WHY)
        env.default("FI_EFA_FORK_SAFE", "1", _WHY)
        env.default("NCCL_PROTO", "simple", _WHY)
        if job.devices.rdma:
            env.default("FI_EFA_USE_DEVICE_RDMA", "1", _WHY)
    wrapper = (_LAUNCHER,) if installed else ()
    return replace(planner.plan_with(request, env, options, counts, wrapper), runner="smddp")
