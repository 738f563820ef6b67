"""Trainium: the cores, the tools that count them, and torch-neuronx."""

from collections.abc import Iterator
from importlib import metadata

from trainlaunch.doctor.finding import Finding, error, ok, warning
from trainlaunch.doctor.pytorch import xla_remedy
from trainlaunch.doctor.system import System
from trainlaunch.source.packages import installed_version

_INDEX = "https://pip.repos.neuron.amazonaws.com"
_TOOLS = "Install aws-neuronx-tools from https://apt.repos.neuron.amazonaws.com."


def check(system: System) -> Iterator[Finding]:
    cores = system.machine.neuron_cores
    version = installed_version("torch-neuronx")
    stubs = [name for name in ("torch-neuronx", "neuronx-cc", "libneuronxla") if _is_stub(name)]
    for name in stubs:
        yield error(
            f"{name} is PyPI's placeholder, which only raises ImportError.",
            f"Run: pip install --extra-index-url {_INDEX} '{name}>=2'",
        )
    yield _devices(system, wanted=bool(version) and not stubs)
    if version and not stubs:
        yield _import(system, version)
    elif cores and not version:
        yield error(
            f"torch-neuronx is not installed, so torch cannot use the {cores} NeuronCores.",
            f"Run: pip install --extra-index-url {_INDEX} 'torch-neuronx>=2' 'neuronx-cc>=2'",
        )


def _is_stub(name: str) -> bool:
    try:
        return "WRONG PACKAGE" in (metadata.distribution(name).read_text("METADATA") or "")
    except metadata.PackageNotFoundError:
        return False


def _devices(system: System, wanted: bool) -> Finding:
    if system.machine.neuron_cores:
        return ok(f"{system.machine.neuron_cores} NeuronCores")
    tool = system.find("neuron-ls", "opt/aws/neuron/bin")
    present = any(system.root.glob("dev/neuron[0-9]*"))
    if not tool and (present or wanted):
        return warning("neuron-ls is missing, so cores are counted by instance type.", _TOOLS)
    if tool and present:
        problem = system.run(tool, "-j").problem or "its output lists none"
        return error(
            f"There are Neuron devices, but neuron-ls finds no cores: {problem}",
            "Install the aws-neuronx-tools release that matches the host's Neuron driver.",
        )
    return ok("no NeuronCores")


def _import(system: System, version: str) -> Finding:
    problem = system.python("import torch_neuronx").problem
    if not problem:
        return ok(f"torch-neuronx {version}")
    what = f"torch-neuronx {version} cannot be imported: {problem}"
    if "libpython" in problem:
        return error(what, xla_remedy(problem))
    remedy = "Install torch, torch-neuronx and aws-neuronx-runtime-lib of one Neuron release."
    if system.machine.neuron_cores:
        return error(what, remedy)
    return warning(what, f"It may only lack a device: check again on Trainium. {remedy}")
