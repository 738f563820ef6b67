"""Plans PyTorch/XLA through PJRT and torchrun, with one rank for each device."""

import ast
import warnings
from dataclasses import replace
from pathlib import Path

from trainlaunch import start
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.runners import neuron, torchrun
from trainlaunch.runners.environment import Environment
from trainlaunch.runners.plan import PRIVATE, Plan, Releases, Request
from trainlaunch.runners.xla import adapters
from trainlaunch.source.entry import Entry

_PORT = "XLA_COORDINATOR_PORT"
# These variables are removed. Each would override torchrun's, or multiply the ranks.
_STALE = (
    "PJRT_LOCAL_PROCESS_RANK",
    "PJRT_LOCAL_PROCESS_COUNT",
    "GPU_NUM_DEVICES",
    "NEURONCORE_NUM_DEVICES",
)
_INSTALL = {
    "CUDA": "install a CUDA build of torch-xla 2.2 to 2.8, and the torch of the same version",
    "NEURON": "install torch-neuronx (the XLA stack) from the Neuron index",
}
_NO_XLA = "This image has native TorchNeuron instead: to use that, set runner=neuron"
_ANY_DEVICE = "pip install torch-xla, in the same version as torch"


def plan(request: Request) -> Plan:
    job = request.job
    env = Environment(job.environ)
    device = _choose_device(env, job)
    ranks = _count_ranks(job, device)
    request = replace(
        request,
        job=replace(job, settings=replace(job.settings, processes_per_host=ranks)),
        entry=_entry(request),
    )
    base = neuron.plan(request) if device == "NEURON" else torchrun.plan(request)
    env.port(_PORT, "8547", "the coordinator, in rank 0")
    if env[_PORT] in (base.env["MASTER_PORT"].value, str(job.placement.control_port)):
        raise JobError(
            f"{_PORT} is {env[_PORT]}, which MASTER_PORT or trainlaunch itself uses on "
            f"{job.master}. Set it to another port."
        )
    env.set(f"{PRIVATE}ADAPTER", adapters.__file__, "xmp.spawn runs in the rank itself")
    grace = f"{job.settings.stop_grace:g}"
    env.set(adapters.GRACE_VARIABLE, grace, "rank 0 waits this long for the others")
    if device == "CPU" and base.world_size > 1:
        env.warnings.append(
            "On the CPU, torch_xla makes each rank a world of one, so its collectives do not "
            "cross ranks. Use this to try a script, not to train."
        )
    remedy = _INSTALL.get(device, _ANY_DEVICE)
    if device == "NEURON" and job.neuron_stack == "native":
        remedy += f". {_NO_XLA}"
    # PJRT replaced XRT in torch_xla 2.1. Its CUDA support got a coordinator in 2.2, and was removed
    # in 2.9.
    first, last = ((2, 2), (2, 8)) if device == "CUDA" else ((2, 1), None)
    return replace(
        base,
        runner="xla",
        env={**base.env, **env.variables},
        unset=(*base.unset, *(name for name in _STALE if name in job.environ)),
        required_packages={**base.required_packages, "torch-xla": remedy},
        required_releases={"torch-xla": Releases(first, last, f"PJRT_DEVICE={device}", remedy)},
        warnings=(*base.warnings, *env.warnings),
    )


def _choose_device(env: Environment, job: Job) -> str:
    counts = _device_counts(job)
    given = job.environ.get("PJRT_DEVICE", "").strip().upper()
    found = next((kind for kind, count in counts.items() if count), "CPU")
    if not given:
        what = {"CUDA": "GPUs", "NEURON": "NeuronCores", "CPU": "no accelerators"}[found]
        env.set("PJRT_DEVICE", found, f"there are {what} {job.devices.origin}")
    elif given == "GPU":
        env.set("PJRT_DEVICE", "CUDA", "torch_xla has renamed GPU")
    else:
        env.set("PJRT_DEVICE", given, "set by the job or the image")
    device = env["PJRT_DEVICE"]
    if counts.get(device) == 0:
        raise JobError(
            f"PJRT_DEVICE is {given}, but there is no such device {job.devices.origin}. "
            f"Choose another instance type, or set PJRT_DEVICE={found}."
        )
    if device == "CPU" != found:
        env.warnings.append(f"PJRT_DEVICE=CPU leaves the {found} devices idle. Unset it.")
    return device


def _device_counts(job: Job) -> dict[str, int]:
    return {"CUDA": job.devices.gpus, "NEURON": job.devices.neuron_cores}


def _count_ranks(job: Job, device: str) -> int:
    devices = _device_counts(job).get(device, 1)
    asked = job.settings.processes_per_host or job.platform.get("mpi_num_of_processes_per_host")
    # Under SPMD, one process drives all of its host's devices.
    ranks = int(asked or (1 if job.environ.get("XLA_USE_SPMD") == "1" else devices))
    if device == "CUDA" and ranks > devices:
        raise JobError(
            f"{ranks} ranks a host do not fit the {devices} GPU(s) {job.devices.origin}: under "
            f"XLA, each takes the GPU of its local rank. Set processes_per_host to {devices} "
            "or less."
        )
    return ranks


def _entry(request: Request) -> Entry:
    """Start the script through `mp_fn.py` if it defines `_mp_fn` and never uses it.

    Scripts that were written for SageMaker's XLA launcher leave that call to the launcher.
    """
    args = request.entry.python_args
    if args is None:
        return request.entry
    file = f"{args[1].replace('.', '/')}.py" if args[0] == "-m" else args[0]
    if not _leaves_mp_fn_uncalled(request.code / file):
        return request.entry
    command = (*start.command("trainlaunch.runners.xla.mp_fn"), *args)
    return Entry(command, command[1:])


def _leaves_mp_fn_uncalled(file: Path) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False  # Python will report the problem when it runs the script.
    defined = any(
        getattr(node, "name", None) == "_mp_fn"
        for statement in tree.body
        for node in (statement, *getattr(statement, "names", ()))
    )
    return defined and not any(
        isinstance(node, ast.Name) and node.id == "_mp_fn" for node in ast.walk(tree)
    )
