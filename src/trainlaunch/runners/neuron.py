"""Plans the neuron runner, which is torchrun on Trainium.

The visible cores, the root communicator and the PJRT variables are left to torch-neuronx. Its XLA
stack and its native stack need different values, and each derives them from torchrun's variables.
"""

from collections.abc import Iterator
from dataclasses import replace

from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.runners import torchrun
from trainlaunch.runners.environment import distributed_environment
from trainlaunch.runners.plan import Plan, Request

_XLA_ONLY = ("ml.trn1", "ml.inf")
COMPILE_ONLY = "TORCH_NEURONX_COMPILE_ONLY"


def plan(request: Request) -> Plan:
    job = request.job
    env = distributed_environment(request)
    ranks = torchrun.ranks_per_host(job)
    env.warnings += check_ranks(job, ranks)
    if job.neuron_stack == "native":
        env.warnings += _native_warnings(job)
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
    several_hosts = len(job.peers) > 1
    # Only the XLA stack's manual restricts the counts. Native TorchNeuron's does not.
    is_native = job.neuron_stack == "native"
    fitting = () if is_native else job.devices.fitting_counts(several_hosts=several_hosts)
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


def _native_warnings(job: Job) -> Iterator[str]:
    if job.instance_type.startswith(_XLA_ONLY):
        yield (
            "This image has native TorchNeuron, which AWS supports on trn2 and trn3 alone. For "
            f"{job.instance_type}, use an image with the XLA stack (torch-neuronx 2.9 or earlier)."
        )
    if job.environ.get(COMPILE_ONLY) == "1":
        yield (
            f"{COMPILE_ONLY}=1: this job only compiles. Its losses, checkpoints and outputs are "
            "not a trained model."
        )
