"""torchrun on Trainium.

Visible cores, the root communicator and the PJRT variables are left to torch-neuronx: its XLA
stack and its native stack want different values, and each derives its own from torchrun's.
"""

from dataclasses import replace

from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.runners import torchrun
from trainlaunch.runners.environment import distributed_environment
from trainlaunch.runners.plan import Plan, Request


def plan(request: Request) -> Plan:
    job = request.job
    env = distributed_environment(request)
    ranks = torchrun.ranks_per_host(job)
    env.warnings += check_ranks(job, ranks)
    return replace(torchrun.plan_with(request, env, ranks), runner="neuron")


def check_ranks(job: Job, ranks: int) -> list[str]:
    """Refuse more ranks than cores, and return warnings for counts that Neuron rules out."""
    cores = job.devices.neuron_cores
    if not cores:
        raise JobError(
            "The neuron runner found no NeuronCores: neuron-ls lists none, and "
            f"{job.instance_type} is not known to have any. Choose a trn1, trn1n or trn2 instance "
            "type, or set runner=torchrun."
        )
    documented = job.devices.rank_counts
    several_hosts = len(job.peers) > 1
    fitting = [n for n in (documented[-1:] if several_hosts else documented) if n <= cores]
    counts = ", ".join(map(str, fitting)) or f"at most {cores}"
    remedy = f"Set processes_per_host to a count that fits: {counts}."
    if ranks > cores:
        raise JobError(
            f"{ranks} ranks a host do not fit the {cores} NeuronCores {job.devices.origin}. "
            f"{remedy}"
        )
    if fitting and ranks not in fitting:
        where = f"{'several hosts' if several_hosts else 'one host'} of {job.instance_type}"
        return [f"Neuron's collectives do not support {ranks} ranks a host on {where}. {remedy}"]
    return []
