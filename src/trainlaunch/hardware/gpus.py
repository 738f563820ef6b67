"""Asks NVML, the NVIDIA driver's library, about the GPUs. The calls are made by `nvml.py`."""

import ctypes
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from trainlaunch.hardware.tool import DeviceTool
from trainlaunch.startup import CARRIED, is_bundled

_LIBRARY = "libnvidia-ml.so.1"
# Without persistence mode, the driver first has to wake every GPU.
_FIRST_TIMEOUT = 60.0


class GpuReport(TypedDict):
    # NVML's number, which counts other jobs' GPUs too.
    index: int
    uuid: str
    # What the driver says of a GPU that it has given up on.
    lost: str | None
    # The fields of a `Load`, or None where the GPU does not tell whether it is busy.
    load: dict[str, Any] | None


def count_gpus(environ: Mapping[str, str]) -> int:
    """A lost GPU counts, so that a job fails and names it, and does not run on fewer."""
    with suppress(OSError, ValueError):
        if has_nvml(environ):
            return len(list_gpus(environ))
    return 0


def has_nvml(environ: Mapping[str, str]) -> bool:
    """Look for the library without a child, which would slow the start of a host with no GPU."""
    folders = environ.get("LD_LIBRARY_PATH", "").split(":")
    if any(os.path.exists(os.path.join(folder, _LIBRARY)) for folder in folders):
        return True
    with suppress(OSError):
        ctypes.CDLL(_LIBRARY)  # Loading it does not touch the driver.
        return True
    return False


def list_gpus(environ: Mapping[str, str]) -> list[GpuReport]:
    with closing(nvml_tool(environ)) as tool:
        return ask_nvml(tool, _FIRST_TIMEOUT)


def nvml_tool(environ: Mapping[str, str]) -> DeviceTool:
    program = str(Path(__file__).with_name("nvml.py"))
    return DeviceTool((sys.executable, "-I", "-S", program, _find_pynvml()), environ)


def ask_nvml(tool: DeviceTool, timeout: float) -> list[GpuReport]:
    """The GPUs that this process may use. An OSError says why there is no answer."""
    answer = tool.ask(timeout)
    if "error" in answer:
        raise OSError(answer["error"])
    return list(answer["gpus"])


@cache
def _find_pynvml() -> str:
    """Go by the package's record, since the user's code on PYTHONPATH may have a `pynvml.py`."""
    if is_bundled():
        return os.path.join(CARRIED, "pynvml.py")
    from importlib import metadata  # It is slow to import, and a host with no GPU can do without.

    try:
        return str(metadata.distribution("nvidia-ml-py").locate_file("pynvml.py"))
    except metadata.PackageNotFoundError:
        raise OSError("the package nvidia-ml-py is not installed") from None


# JOINED: Whether a build of torch has kernels for a GPU.
KERNELS_REMEDY = (
    "Install a torch that is built for this GPU, or choose another instance type. "
    "For a V100 (p3), that is a CUDA 12.6 build."
)


def missing_kernels(gpu: str, capability: Sequence[int], built_for: Sequence[str]) -> str:
    """Say that there are none, or nothing. `built_for` is torch's `get_arch_list()`."""
    major, minor = capability
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for))
    # Machine code runs on later GPUs of its generation. The driver compiles PTX for any later one.
    if not targets or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in targets
    ):
        return ""
    return (
        f"torch has no kernels for the {gpu} (sm_{major}{minor}): "
        f"it was built for {', '.join(built_for)}."
    )
