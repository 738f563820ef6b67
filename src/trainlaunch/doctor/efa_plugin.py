"""The plugins that lead NCCL and Neuron to EFA. Checking them needs no device."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainlaunch.doctor import libraries
from trainlaunch.doctor.finding import Diagnostic, ok, warning
from trainlaunch.doctor.system import System
from trainlaunch.hardware import efa_plugin
from trainlaunch.hardware.efa_plugin import VARIABLE, Plugin
from trainlaunch.job.packages import installed_version

INSTALL = "Run AWS's EFA installer in the image: efa_installer.sh -y --skip-kmod --no-verify"
_REINSTALL = "Install the plugin and libfabric of one release, built for this system."
_SLOW = "so NCCL uses TCP between hosts"
# The container runtime brings these with the GPUs, so a build has none of them.
_DRIVER = ("libcuda.so", "libnvidia-")
# AWS's builds open it by this name once NCCL starts, so it is not among what they link.
_RUNTIME = "libcudart.so"


def check(system: System, has_libfabric: bool) -> Iterator[Diagnostic]:
    environ, root, machine = system.environ, system.root, system.machine
    uses_nccl = machine.gpus or "+cu" in (installed_version("torch") or "")
    if plugin := efa_plugin.find_plugin(environ, root):
        title = f"aws-ofi-nccl {plugin.label or 'of unknown version'} ({plugin.library})"
        findings = [*_nccl_loading(system, plugin, title), *_nccl_lookup(system, plugin, title)]
        yield from findings or [ok(title)]
    elif plugin := efa_plugin.installed_plugin(environ, root):
        yield warning(
            f"{VARIABLE}={efa_plugin.chosen_plugin(environ, root)} does not lead to "
            f"{plugin.library}, so NCCL does not use EFA.",
            f"Remove it from the environment or from nccl.conf. {_how_to_select(plugin)}".strip(),
        )
    elif uses_nccl and (machine.efa or has_libfabric):
        yield warning(
            f"aws-ofi-nccl is missing, {_SLOW}.",
            f"{INSTALL}\nFrom 1.48 on, add --disable-ngc, or it skips the plugin on nvidia/cuda.",
        )
    neuron = root / "opt/aws/neuron/lib/libnccom-net.so"
    if neuron.exists():
        what = f"Neuron's EFA plugin ({neuron})"
        cannot = f"{what} cannot load, so Trainium jobs cannot span hosts"
        yield from list(_loading(system, neuron, cannot, [neuron.parent])) or [ok(what)]


def _nccl_loading(system: System, plugin: Plugin, title: str) -> Iterator[Diagnostic]:
    # torch has loaded the CUDA libraries of its wheels by the time that NCCL opens the plugin.
    folders = [lib for entry in sys.path for lib in Path(entry).glob("nvidia/*/lib")]
    folders += [plugin.library.parent] if plugin.folder else []
    yield from _loading(system, plugin.library, f"{title} cannot load, {_SLOW}", folders)
    opens_runtime = f"{_RUNTIME}\0".encode() in plugin.library.read_bytes()
    if opens_runtime and libraries.load_problem(system, _RUNTIME):
        yield warning(
            f"{title} opens {_RUNTIME}, which cannot be loaded by that name, {_SLOW}.",
            f"Link {_RUNTIME} to the CUDA runtime's library, in a folder on LD_LIBRARY_PATH.",
        )


def _loading(
    system: System, library: Path, cannot: str, folders: Sequence[Path]
) -> Iterator[Diagnostic]:
    absent = libraries.missing(system, library, folders)
    if lacking := [name for name in absent if system.machine.gpus or not name.startswith(_DRIVER)]:
        yield warning(f"{cannot}: it lacks {', '.join(lacking)}.", libraries.remedy(lacking))
    elif not absent and (problem := libraries.load_problem(system, library, folders)):
        yield warning(f"{cannot}: {problem}", _REINSTALL)


def _nccl_lookup(system: System, plugin: Plugin, title: str) -> Iterator[Diagnostic]:
    if not plugin.folder and not _is_found(system, plugin.library):
        yield warning(
            f"NCCL does not find {title}, {_SLOW}.",
            f"Put {plugin.library.parent} on LD_LIBRARY_PATH, or in ld.so.conf and run ldconfig.",
        )
    elif needed := _how_to_select(plugin):
        yield warning(
            f"NCCL does not find {title} by itself. trainlaunch leads it there, but not under "
            "the process runner.",
            needed,
        )


def _is_found(system: System, library: Path) -> bool:
    if str(library) in (efa_plugin.chosen_plugin(system.environ, system.root) or ""):
        return True
    problem = libraries.load_problem(system, library.name)
    return not problem.startswith(f"{library.name}: cannot open")


def _how_to_select(plugin: Plugin) -> str:
    steps = [f"set {VARIABLE}={plugin.name}"] if plugin.name else []
    steps += [f"put {plugin.folder} on LD_LIBRARY_PATH"] if plugin.folder else []
    return f"In the image, {' and '.join(steps)}." if steps else ""
