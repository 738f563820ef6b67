"""Checks what connects hosts: EFA with its plugins for NCCL and Neuron, Open MPI and ssh.

Only some jobs need these, so a missing part is a warning. The plugins can be checked without a
device.
"""

import os
import pwd
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainlaunch.doctor.system import Diagnostic, System, error, library_remedy, ok, warning
from trainlaunch.hardware import efa_plugin
from trainlaunch.hardware.efa_plugin import VARIABLE, Plugin
from trainlaunch.job.packages import installed_version

_INSTALL_EFA = "Run AWS's EFA installer in the image: efa_installer.sh -y --skip-kmod --no-verify"
_REINSTALL = "Install the plugin and libfabric of one release, built for this system."
_SLOW = "so NCCL uses TCP between hosts"
# The container runtime mounts these with the GPUs, so they are absent while an image is built.
_DRIVER_LIBRARIES = ("libcuda.so", "libnvidia-")
# AWS's plugin opens this library by name when NCCL starts, so `ldd` does not list it.
_CUDA_RUNTIME = "libcudart.so"

_OPEN_MPI = "Open MPI 4 or 5 (Debian: openmpi-bin; Amazon Linux: openmpi)"
_CLIENT = "openssh-client (Amazon Linux: openssh-clients)"
_SSH = {"ssh": _CLIENT, "ssh-keygen": _CLIENT, "sshd": "openssh-server"}
_LOAD_MPI = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
# The loader exits with this code when a library is missing.
_CANNOT_START = 127


def check_efa(system: System) -> Iterator[Diagnostic]:
    fi_info = system.find("fi_info", "opt/amazon/efa/bin")
    if system.machine.efa:
        yield from _efa_devices(system, fi_info)
    else:
        yield ok("no EFA devices" + (", libfabric is installed" if fi_info else ""))
    yield from _plugins(system, has_libfabric=bool(fi_info))
    yield from _efa_variables(system)


def check_mpi(system: System) -> Iterator[Diagnostic]:
    mpirun = system.find("mpirun")
    if not mpirun:
        yield warning("mpirun is not on PATH.", f"For MPI and SMDDP jobs, install {_OPEN_MPI}.")
        return
    result = system.run(mpirun, "--version")
    version = re.search(r"\((?:Open MPI|OpenRTE)\) ((\d+)\S*)", result.output)
    if result.problem:
        yield error(f"{mpirun} fails: {result.problem}", f"Reinstall {_OPEN_MPI}.")
    elif not version or int(version[2]) < 4:
        yield warning(
            f"{mpirun} is not Open MPI 4 or later: {result.first_line}",
            f"For MPI and SMDDP jobs, put {_OPEN_MPI} first on PATH.",
        )
    else:
        yield ok(f"Open MPI {version[1]} ({mpirun})")
        if installed_version("mpi4py") and (problem := system.python(_LOAD_MPI).problem):
            yield warning(
                f"mpi4py cannot load MPI: {problem}",
                "Put Open MPI's lib folder on LD_LIBRARY_PATH, or rebuild mpi4py against it.",
            )


def check_ssh(system: System) -> Iterator[Diagnostic]:
    findings = list(_ssh_problems(system))
    yield from findings or [ok("ssh, sshd and ssh-keygen")]


def _efa_devices(system: System, fi_info: str | None) -> Iterator[Diagnostic]:
    machine = system.machine
    devices = f"{machine.efa} EFA device(s)"
    if not fi_info:
        yield warning(f"libfabric is missing, so the {devices} go unused.", _INSTALL_EFA)
    elif problem := system.run(fi_info, "-p", "efa").problem:
        yield warning(
            f"libfabric cannot open the {devices}: {problem}",
            f"Start the container with --device /dev/infiniband. {_INSTALL_EFA}",
        )
    else:
        yield ok(devices)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY:
        yield warning(
            f"Locked memory is limited to {limit // 1024} KiB, and EFA locks its buffers.",
            "Start the container with --ulimit memlock=-1.",
        )


def _efa_variables(system: System) -> Iterator[Diagnostic]:
    if system.environ.get("FI_EFA_USE_DEVICE_RDMA") == "1" and not system.machine.neuron_cores:
        yield warning(
            "FI_EFA_USE_DEVICE_RDMA=1 aborts jobs on g4dn, g5 and p3dn, whose EFA has no RDMA.",
            "Remove it from the image. trainlaunch sets it where it is needed.",
        )
    if "RDMAV_FORK_SAFE" in system.environ:
        yield warning(
            "RDMAV_FORK_SAFE is set, which can break EFA on newer kernels.",
            "Remove it from the image.",
        )


def _plugins(system: System, has_libfabric: bool) -> Iterator[Diagnostic]:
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
            f"{_INSTALL_EFA}\n"
            "From 1.48 on, add --disable-ngc, or it skips the plugin on nvidia/cuda.",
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
    opens_runtime = f"{_CUDA_RUNTIME}\0".encode() in plugin.library.read_bytes()
    if opens_runtime and system.load_problem(_CUDA_RUNTIME):
        yield warning(
            f"{title} opens {_CUDA_RUNTIME}, which cannot be loaded by that name, {_SLOW}.",
            f"Link {_CUDA_RUNTIME} to the CUDA runtime's library, in a folder on LD_LIBRARY_PATH.",
        )


def _loading(
    system: System, library: Path, cannot: str, folders: Sequence[Path]
) -> Iterator[Diagnostic]:
    """Warn if `library` cannot be loaded. The warning begins with `cannot`."""
    absent = system.missing_libraries(library, folders)
    if lacking := [
        name for name in absent if system.machine.gpus or not name.startswith(_DRIVER_LIBRARIES)
    ]:
        yield warning(f"{cannot}: it lacks {', '.join(lacking)}.", library_remedy(lacking))
    elif not absent and (problem := system.load_problem(library, folders)):
        yield warning(f"{cannot}: {problem}", _REINSTALL)


def _nccl_lookup(system: System, plugin: Plugin, title: str) -> Iterator[Diagnostic]:
    """Warn if NCCL would not find the plugin by itself."""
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
    problem = system.load_problem(library.name)
    return not problem.startswith(f"{library.name}: cannot open")


def _how_to_select(plugin: Plugin) -> str:
    steps = [f"set {VARIABLE}={plugin.name}"] if plugin.name else []
    steps += [f"put {plugin.folder} on LD_LIBRARY_PATH"] if plugin.folder else []
    return f"In the image, {' and '.join(steps)}." if steps else ""


def _ssh_problems(system: System) -> Iterator[Diagnostic]:
    for name, package in _SSH.items():
        program = system.find(name, "usr/sbin")
        if not program:
            yield warning(f"{name} is missing.", f"For MPI on several hosts, install {package}.")
        # These programs share no version flag, but each answers an unknown flag with its usage.
        elif (result := system.run(program, "--help")).code == _CANNOT_START or result.code < 0:
            yield error(f"{program} cannot start: {result.problem}", f"Reinstall {package}.")
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        yield warning(
            f"User id {os.getuid()} is not in /etc/passwd, and ssh refuses such a user.",
            f"For MPI on several hosts, add it to the image: useradd --uid {os.getuid()} trainer",
        )
