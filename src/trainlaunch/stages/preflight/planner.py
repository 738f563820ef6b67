"""Plans the preflight: a network check, and then the job's own launch with our program in it."""

import json
from dataclasses import replace

from trainlaunch import start
from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import lookup
from trainlaunch.job.compile_cache import TORCH_NEURON_CACHES
from trainlaunch.job.job import Job
from trainlaunch.job.runner_table import Runner
from trainlaunch.runners import neuron, process, torchrun
from trainlaunch.runners.plan import Plan, Planner, Request, Variable
from trainlaunch.source.entry import Entry
from trainlaunch.stages.preflight.contract import PreflightConfig

PROGRAMS = {"network check": "Its program", "preflight": "Its program"}
# Hosts that share their fate start the network check together, so they need only this long to reach
# MASTER_PORT.
_PORT_TIMEOUT = 15.0
# The programs enforce the timeout themselves, since they know which rank is behind. The plan's
# deadline is this much later, and catches a launcher that never starts them.
_BACKSTOP = 30.0


def plans(request: Request, training: Plan, planner: Planner) -> list[Plan]:
    job = request.job
    if job.settings.preflight == "false":
        return []
    _check_device_count(job)
    timeout = job.settings.preflight_timeout
    port_timeout = min(timeout, _PORT_TIMEOUT)
    runner = training.abilities
    if not runner.is_distributed:
        job, port_timeout = _as_distributed(job), timeout
        planner = neuron.plan if job.devices.neuron_cores else torchrun.plan
    ranks = -(-training.world_size // len(job.peers)) if runner.is_distributed else 1
    config = PreflightConfig(
        host=job.host,
        hosts=job.peers,
        addresses=tuple(map(job.placement.address_of, job.peers)),
        device=_device(job, runner, ranks),
        timeout=timeout,
        compile=job.settings.preflight == "compile",
    )

    def running(module: str, config: PreflightConfig) -> Request:
        command = start.command(module)
        entry = Entry(command, command[1:])
        return replace(request, job=replace(job, arguments=(config.to_argument(),)), entry=entry)

    network = process.plan(running(f"{__package__}.network", replace(config, timeout=port_timeout)))
    collectives = planner(running(f"{__package__}.rank_main", config))
    if config.device == "neuron":
        collectives = _on_the_cores(collectives, job)
    if config.compile:
        cold = Variable(str(request.scratch / "preflight"), "a cache would hide a broken compiler")
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cold)
        if config.device == "neuron":
            for name, own in TORCH_NEURON_CACHES.items():
                caches[name] = replace(cold, value=f"{cold.value}/{own}")
        collectives = replace(collectives, env={**collectives.env, **caches})
    stages = {"network check": network} if len(job.peers) > 1 else {}
    return [
        replace(plan, stage=stage, deadline=timeout + _BACKSTOP, warnings=(), why="preflight is on")
        for stage, plan in (stages | {"preflight": collectives}).items()
    ]


def _on_the_cores(plan: Plan, job: Job) -> Plan:
    """Make TorchNeuron really use the cores.

    It can be told to compile only, and by default it repeats on the CPU what fails on a core.
    """
    strict = Variable("1", "the CPU would stand in for a broken core or compiler")
    return replace(
        plan,
        env={**plan.env, "TORCH_NEURONX_FALLBACK_ONLY_FOR_UNIMPLEMENTED_OPS": strict},
        unset=(*plan.unset, *({neuron.COMPILE_ONLY} & job.environ.keys())),
    )


def _as_distributed(job: Job) -> Job:
    """Spread a job of the process runner over its instance group, with one rank for each device.

    Such a script starts its own ranks, and most likely does so in this way.
    """
    group = json.loads(job.variables.get("SM_CURRENT_INSTANCE_GROUP_HOSTS") or "[]")
    alike = tuple(host for host in job.peers if host in group) or job.peers
    return replace(
        job,
        peers=alike,
        master=alike[0],
        settings=replace(job.settings, processes_per_host=None),
        platform={**job.platform, "mpi_num_of_processes_per_host": None},
    )


def _device(job: Job, runner: Runner, ranks: int) -> str:
    if job.environ.get("XLA_USE_SPMD") == "1":
        return "cpu"  # Under SPMD, XLA has no process group.
    if runner.drives_xla:
        return "xla"
    if job.devices.neuron_cores and runner.drives_neuron:
        return "neuron"
    # NCCL refuses ranks that share a GPU, so such a script uses Gloo.
    return "cuda" if job.devices.gpus >= ranks else "cpu"


def _check_device_count(job: Job) -> None:
    """Refuse a host that has lost a device. It would start fewer ranks, and none would notice."""
    listed, machine = lookup(job.instance_type), job.machine
    size = machine.logical_core_size or listed.logical_core_size
    for kind, found, expected in (
        ("GPUs", machine.gpus, listed.gpus),
        (
            "NeuronCores",
            machine.neuron_cores,
            listed.neuron_cores * listed.logical_core_size // size,
        ),
    ):
        if 0 < found < expected:
            raise JobError(
                f"The preflight failed. {job.host} has {found} of the {expected} {kind} of "
                f"{job.instance_type}. Start the job again to get other hardware."
            )
