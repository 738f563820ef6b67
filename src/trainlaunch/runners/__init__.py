"""Runners: pure functions from a job to a Plan. They start nothing."""

from collections.abc import Callable
from dataclasses import replace

from trainlaunch.job.arguments import check_fits
from trainlaunch.job.job import Job
from trainlaunch.runners import mpi, neuron, precompile, preflight, process, smddp, torchrun, xla
from trainlaunch.runners.plan import Plan, Request
from trainlaunch.warm.planner import warmed
from trainlaunch.runners.watching import watched

_RUNNERS: dict[str, Callable[[Request], Plan]] = {
    "process": process.plan,
    "torchrun": torchrun.plan,
    "neuron": neuron.plan,
    "mpi": mpi.plan,
    "smddp": smddp.plan,
    "xla": xla.plan,
}

# The SDK's switches, in their order of precedence.
SWITCHES = (
    ("mpi_enabled", "mpi"),
    ("pytorch_ddp_enabled", "smddp"),
    ("torch_distributed_enabled", "torchrun"),
    ("distributed_dataparallel_enabled", "smddp"),
    ("pytorch_xla_multi_worker_enabled", "xla"),
)


def choose_runner(job: Job) -> tuple[str, str]:
    """Return the runner's name, and why."""
    chosen = [(name, f"sagemaker_{key} is on") for key, name in SWITCHES if job.platform.get(key)]
    if job.settings.runner:
        chosen.insert(0, (job.settings.runner, f"the runner setting is {job.settings.runner}"))
    if not chosen:
        return "process", "no distribution is set"
    name, why = chosen[0]
    if name != "process" and not job.in_distribution:
        return "process", "this host's instance group is not distributed"
    if name == "torchrun" and job.devices.neuron_cores:
        return "neuron", f"{why}, and there are NeuronCores {job.devices.origin}"
    return name, why


def make_plans(request: Request) -> tuple[Plan, ...]:
    """Plan this host's launches, in order. Each ends on all hosts before the next begins."""
    job = request.job
    name, why = choose_runner(job)
    runner = _RUNNERS[name]
    training = replace(runner(request), why=why)
    plans = tuple(
        warmed(watched(plan, job), request) if plan.stage == "train" else plan
        for plan in precompile.plans(request, training, runner)
    )
    given = {f"sagemaker_{key}": value for key, value in job.platform.items()}
    for plan in plans:
        check_fits(plan.script, plan.environment(job.environ), {**job.hyperparameters, **given})
    return (*preflight.plans(request, training, runner), *plans)
