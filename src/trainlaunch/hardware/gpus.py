"""Lists the GPUs through NVML, the driver's library, and checks that torch has kernels for them.

The NVML calls themselves are made by `nvml.py` in a child process.
"""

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
KERNELS_REMEDY = (
    "Install a torch that is built for this GPU, or choose another instance type. "
    "For a V100 (p3), that is a CUDA 12.6 build."
)


class GpuReport(TypedDict):
    # NVML's number for the GPU. NVML also counts the GPUs of other jobs.
    index: int
    uuid: str
    # The driver's message, if the GPU is lost or needs a reset.
    lost: str | None
    # The fields of a `Load`, or None where the GPU does not tell whether it is busy.
    load: dict[str, Any] | None


def count_gpus(environ: Mapping[str, str]) -> int:
    """Count the GPUs, lost ones too, so that a job fails and names them instead of using fewer."""
    with suppress(OSError, ValueError):
        if has_nvml(environ):
            return len(list_gpus(environ))
    return 0


def has_nvml(environ: Mapping[str, str]) -> bool:
    """Whether the library exists. This starts no child, so that a host without GPUs starts fast."""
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


def missing_kernels(gpu: str, capability: Sequence[int], built_for: Sequence[str]) -> str:
    """A message if torch has no kernels for the GPU, else "". `built_for` is `get_arch_list()`."""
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


@cache
def _find_pynvml() -> str:
    """Find the file through the package's metadata, as the user's code may have a `pynvml.py`."""
    if is_bundled():
        return os.path.join(CARRIED, "pynvml.py")
    from importlib import metadata  # It is slow to import, and a host with no GPU can do without.

    try:
        return str(metadata.distribution("nvidia-ml-py").locate_file("pynvml.py"))
    except metadata.PackageNotFoundError:
        raise OSError("the package nvidia-ml-py is not installed") from None
