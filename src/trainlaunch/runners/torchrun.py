"""The torchrun runner. torchrun starts keepers, so it never sees the script's arguments."""

from trainlaunch.job.job import Job
from trainlaunch.runners.environment import (
    Environment,
    distributed_environment,
    stale_rank_variables,
)
from trainlaunch.runners.plan import KEEPER, Plan, Request
from trainlaunch.startup import TORCHRUN


def ranks_per_host(job: Job) -> int:
    return int(
        job.settings.processes_per_host
        or job.platform.get("mpi_num_of_processes_per_host")
        or job.devices.gpus
        or job.devices.neuron_cores
        or 1
    )


def plan(request: Request) -> Plan:
    return plan_with(request, distributed_environment(request), ranks_per_host(request.job))


def plan_with(request: Request, env: Environment, ranks: int) -> Plan:
    job = request.job
    if ranks > 1:
        env.default("OMP_NUM_THREADS", "1", "torchrun's default, so that ranks share the cores")
    if 0 < job.devices.gpus < ranks:
        env.warnings.append(
            f"{ranks} ranks share {job.devices.gpus} GPU(s), which NCCL refuses. "
            "Lower processes_per_host, unless the script uses Gloo."
        )
    return Plan(
        runner="torchrun",
        hosts=job.peers,
        local_ranks=ranks,
        world_size=ranks * len(job.peers),
        script=request.script,
        cwd=request.code,
        env=env.variables,
        unset=stale_rank_variables(job),
        launcher=(
            *TORCHRUN,
            f"--nnodes={len(job.peers)}",
            f"--nproc-per-node={ranks}",
            f"--node-rank={job.peers.index(job.host)}",
            f"--master-addr={env['MASTER_ADDR']}",
            f"--master-port={env['MASTER_PORT']}",
            "--rdzv-backend=static",
            "--max-restarts=0",
            f"--log-dir={request.scratch}",
            "--no-python",
            *KEEPER,
        ),
        # Without it, torchrun prints a warning.
        launcher_env={"OMP_NUM_THREADS": env["OMP_NUM_THREADS"]} if ranks > 1 else {},
        required_packages={"torch": "pip install torch"},
        warnings=tuple(env.warnings),
    )
