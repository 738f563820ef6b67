"""Checks torch, the GPUs that torch can use, and torch_xla."""

import re
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import suppress

from trainlaunch.doctor.system import Diagnostic, System, error, ok, warning
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.hardware.gpus import KERNELS_REMEDY, has_nvml, list_gpus, missing_kernels
from trainlaunch.job.packages import installed_stack, installed_version

# This keeps torch from loading device plugins. Each has a check of its own, and may fail without
# its device.
_ALONE = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_DOCKER_SHM = 64 * 2**20
_IMPORT = """
import torch, torch.distributed as dist
backends = []
if dist.is_available():
    import torch.distributed.run
    backends = [name for name in ("gloo", "nccl", "mpi") if getattr(dist, f"is_{name}_available")()]
"""
# Only running a kernel shows that the driver is new enough and that the build knows this GPU.
_COMPUTE = """
import torch, torch.distributed as dist
if torch.version.cuda:
    torch.ones(1, device="cuda").add(1).item()
nccl = dist.is_available() and dist.is_nccl_available()
"""
_DESCRIBE = "[cuda.get_device_name(), cuda.get_device_capability(), cuda.get_arch_list()]"

_CUDA_COMPAT = "/usr/local/cuda/compat"


def check(system: System) -> Iterator[Diagnostic]:
    result = system.python(_IMPORT, "[torch.__version__, backends]", **_ALONE)
    if result.problem:
        yield error(
            f"torch cannot be imported: {result.problem}",
            "Install a build for this Python and hardware: pip install --force-reinstall torch",
        )
        return
    version, backends = result.answer
    if backends:
        yield ok(f"torch {version}, with torchrun and {', '.join(backends)}")
    else:
        yield warning(
            f"torch {version} was built without torch.distributed, so no distributed job can run.",
            "Install an official build, or build with USE_DISTRIBUTED=1.",
        )


def check_gpus(system: System) -> Iterator[Diagnostic]:
    found = system.machine.gpus
    gpus = usable_devices("local", system.machine, system.environ).gpus
    if gpus:
        yield from _use_gpus(system, gpus)
    elif found:
        yield warning(f"CUDA_VISIBLE_DEVICES hides all {found} GPU(s).", "Unset it to use them.")
    elif problem := _nvml_problem(system):
        yield warning(
            f"NVML, the NVIDIA driver's library, cannot be asked, so jobs see no GPU: {problem}",
            "Check the host's NVIDIA driver, and start containers with --gpus all.",
        )
    else:
        yield ok("no GPUs")


def check_xla(system: System) -> Iterator[Diagnostic]:
    version = installed_version("torch-xla")
    # Neuron's XLA stack imports torch_xla, so the check of Neuron covers both.
    if not version or installed_stack() == "xla":
        return
    if problem := system.python("import torch_xla").problem:
        yield error(f"torch_xla {version} cannot be imported: {problem}", xla_remedy(problem))
    else:
        yield ok(f"torch_xla {version}")


def xla_remedy(problem: str) -> str:
    if "libpython" in problem:
        return (
            "Install Python's shared library (Debian: libpython3-dev), or put its folder, "
            f"{sysconfig.get_config_var('LIBDIR')}, on LD_LIBRARY_PATH."
        )
    return f"Install the torch-xla of the same version as torch ({installed_version('torch')})."


def cuda_compat_remedy(system: System) -> str:
    """Give the remedy if NVIDIA's forward-compatible libcuda explains why torch cannot compute.

    That library is needed under a driver that is older than it, and breaks under a newer one.
    """
    with suppress(OSError):
        library = (system.root / _CUDA_COMPAT[1:] / "libcuda.so.1").resolve(strict=True)
        compat = _first_version(library.name.removeprefix("libcuda.so."))
        driver = _first_version((system.root / "proc/driver/nvidia/version").read_text())
        searched = system.environ.get("LD_LIBRARY_PATH", "").split(":")
        used = [name for name in searched if re.search(r"cuda[\d.-]*/compat/?$", name)]
        if driver and driver < compat and not used:
            return (
                f"The host's driver is old for this image. Put {_CUDA_COMPAT} on LD_LIBRARY_PATH."
            )
        if compat and driver > compat and used:
            return f"The host's driver is newer than {used[0]}. Take that off LD_LIBRARY_PATH."
    return ""


def _nvml_problem(system: System) -> str:
    """Say why NVML fails. A machine with no sign of an NVIDIA driver has no such problem."""
    if has_nvml(system.environ) or system.find("nvidia-smi"):
        try:
            list_gpus(system.environ)
        except (OSError, ValueError) as problem:
            return str(problem)
    return ""


def _use_gpus(system: System, gpus: int) -> Iterator[Diagnostic]:
    result = system.python(_COMPUTE, "[torch.version.cuda, nccl]", **_ALONE)
    if result.problem:
        yield _cannot_compute(system, gpus, result.problem)
        return
    cuda, nccl = result.answer
    if not cuda:
        yield warning(
            f"torch is a build without CUDA, so it cannot use the {gpus} GPU(s).",
            "Install a CUDA build of torch.",
        )
        return
    yield ok(f"{gpus} GPU(s), CUDA {cuda}")
    if not nccl:
        yield warning("torch was built without NCCL.", "Install an official build, or use Gloo.")
    shm = system.root / "dev/shm"
    if shm.is_dir() and shutil.disk_usage(shm).total <= _DOCKER_SHM:
        yield warning(
            "/dev/shm holds 64 MiB or less, which NCCL and data loaders soon fill.",
            "Start the container with --shm-size=8g.",
        )


def _cannot_compute(system: System, gpus: int, problem: str) -> Diagnostic:
    gpu = system.python("from torch import cuda", _DESCRIBE, **_ALONE)
    if not gpu.problem and (what := missing_kernels(*gpu.answer)):
        return error(what, KERNELS_REMEDY)
    return error(
        f"torch cannot compute on the {gpus} GPU(s): {problem}",
        cuda_compat_remedy(system)
        or "Install a torch built for this GPU and for the CUDA version that nvidia-smi shows.",
    )


def _first_version(text: str) -> tuple[int, ...]:
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()
