"""Checks Trainium: the cores, either stack of torch-neuronx, the compiler and the runtime."""

from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from trainlaunch.doctor.pytorch import xla_remedy
from trainlaunch.doctor.system import Diagnostic, System, error, library_remedy, ok, warning
from trainlaunch.job.packages import (
    Stack,
    installed_stack,
    installed_version,
    is_placeholder,
    release_of,
)

_PIP = "Run: pip install --extra-index-url https://pip.repos.neuron.amazonaws.com"
_TOOLS = "Install aws-neuronx-tools from https://apt.repos.neuron.amazonaws.com."
_ONE_RELEASE = "Install torch, torch-neuronx and aws-neuronx-runtime-lib of one Neuron release."
_STACKS = {"native": "native TorchNeuron", "xla": "PyTorch/XLA"}
# These words of the loader's show that an import would fail even on a machine with devices.
_UNLOADABLE = ("cannot open shared object file", "undefined symbol", "' not found")

# This program of neuronx-cc turns every graph into machine code.
_BACK_END = "walrus_driver"
# neuronx-cc up to 2.27 breaks under islpy 2026.2 and later, though its requirements allow them.
_NEW_ISLPY, _LAST_BEFORE_IT = (2026, 2), (2, 27)


def check(system: System) -> Iterator[Diagnostic]:
    cores = system.machine.neuron_cores
    version, stack = installed_version("torch-neuronx"), installed_stack()
    names = ("torch-neuronx", "neuronx-cc", "libneuronxla")
    stubs = [name for name in names if is_placeholder(name)]
    for name in stubs:
        yield error(
            f"{name} is PyPI's placeholder, which only raises ImportError.",
            f"{_PIP} {_requirement(name)}",
        )
    yield _devices(system, wanted=bool(version) and not stubs)
    if version and stack and not stubs:
        yield _import(system, version, stack)
    elif cores and not version:
        yield error(
            f"torch-neuronx is not installed, so torch cannot use the {cores} NeuronCores.",
            f"{_PIP} {_requirement('torch-neuronx')} {_requirement('neuronx-cc')}",
        )
    compiler = installed_version("neuronx-cc")
    if compiler and "neuronx-cc" not in stubs:
        yield from _compiler(system, compiler)
    # The XLA stack requires the compiler, so there pip has installed it.
    elif stack == "native" and not compiler:
        yield warning(
            "neuronx-cc is not installed, and TorchNeuron compiles even its eager operations.",
            f"{_PIP} {_requirement('neuronx-cc')} nki",
        )
    yield from _runtime(system)


def _requirement(name: str) -> str:
    """Give the requirement that installs the real package for this torch.

    The newest torch-neuronx may belong to the other stack, and would replace torch.
    """
    torch = release_of(installed_version("torch"))
    if name == "torch-neuronx" and len(torch) == 2:
        return f"'{name}=={torch[0]}.{torch[1]}.*'"
    return f"'{name}>=2'"


def _devices(system: System, wanted: bool) -> Diagnostic:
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


def _import(system: System, version: str, stack: Stack) -> Diagnostic:
    problem = system.python("import torch_neuronx").problem
    if not problem:
        return ok(f"torch-neuronx {version} ({_STACKS[stack]})")
    what = f"torch-neuronx {version} ({_STACKS[stack]}) cannot be imported: {problem}"
    torch = installed_version("torch")
    if "libpython" in problem:
        return error(what, xla_remedy(problem))
    if "GLIBC" in problem:
        return error(what, "It needs a newer system. The native wheels are for Ubuntu 26.04.")
    if stack == "native" and torch and release_of(torch) != release_of(version):
        return error(what, f"torch is {torch}. {_PIP} {_requirement('torch-neuronx')}")
    if system.machine.neuron_cores or any(words in problem for words in _UNLOADABLE):
        return error(what, _ONE_RELEASE)
    return warning(what, f"It may only lack a device: check again on Trainium. {_ONE_RELEASE}")


def _runtime(system: System) -> Iterator[Diagnostic]:
    """Check the runtime's libraries. A job would not load libnccom until its first collective."""
    folder = system.root / "opt/aws/neuron/lib"
    for library in (folder / "libnrt.so.1", folder / "libnccom.so"):
        if library.exists() and (absent := system.missing_libraries(library, [folder])):
            yield error(f"{library} lacks {', '.join(absent)}.", library_remedy(absent))


def _compiler(system: System, version: str) -> Iterator[Diagnostic]:
    """Check neuronx-cc. pip installs it without the system libraries that its programs need."""
    title = f"neuronx-cc {version}"
    spec = PathFinder.find_spec("neuronxcc")
    folders = map(Path, spec.submodule_search_locations or () if spec else ())
    programs = [(folder, path) for folder in folders for path in folder.rglob(_BACK_END)]
    findings = [*_islpy(title, version), *_front_end(system, title)]
    for package, program in programs:
        findings += _back_end(system, title, package, program)
    loads = ", whose libraries load" if programs else f" (no {_BACK_END}, so not checked further)"
    yield from findings or [ok(title + loads)]


def _islpy(title: str, version: str) -> Iterator[Diagnostic]:
    islpy = installed_version("islpy")
    if release_of(islpy) >= _NEW_ISLPY and release_of(version) <= _LAST_BEFORE_IT:
        yield error(
            f"islpy {islpy} is too new for {title}: compilations fail with NCC_ISMP902.",
            "Run: pip install 'islpy<2026.2'",
        )


def _front_end(system: System, title: str) -> Iterator[Diagnostic]:
    program = system.find("neuronx-cc")
    if program and (problem := system.run(program, "--version").problem):
        yield error(
            f"{title} cannot start: {problem}",
            "Install what it names. `pip check` shows packages that do not fit the compiler.",
        )


def _back_end(system: System, title: str, package: Path, program: Path) -> Iterator[Diagnostic]:
    own = sorted({library.parent for library in package.rglob("lib*.so*")})
    cannot = f"{title} cannot compile: its {_BACK_END}"
    if absent := system.missing_libraries(program, own):
        yield error(f"{cannot} lacks {', '.join(absent)}.", library_remedy(absent))
    elif problem := system.start_problem(program, own):
        yield error(
            f"{cannot} does not start: {problem}",
            "Use a base image that this release of Neuron supports.",
        )
