"""Answers each line of its input with one line of JSON: what NVML says of the GPUs.

It runs as `python -I -S nvml.py PATH/pynvml.py`, so that a driver that hangs or crashes takes only
this process with it. It can import nothing of trainlaunch.
"""

import json
import os
import select
import sys
import threading
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

# The bits of NVML's reasons for a low clock. Their names differ between releases of pynvml.
_SOFTWARE_THERMAL, _HARDWARE_THERMAL = 0x20, 0x40
_HARDWARE_SLOWDOWN, _POWER_BRAKE = 0x08, 0x80


def _load(path: str) -> Any:
    """Import pynvml from its file, since an older PyPI package installs a folder of that name."""
    spec = spec_from_file_location("pynvml", path)
    assert spec
    assert spec.loader
    module = sys.modules["pynvml"] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _describe_all() -> list[dict[str, Any]]:
    # These are nvidia-smi's messages for NVML's error codes.
    lost = {
        pynvml.NVML_ERROR_GPU_IS_LOST: "[GPU is lost]",
        pynvml.NVML_ERROR_RESET_REQUIRED: "[GPU requires reset]",
    }
    # A GPU that has fallen off the bus mostly gives no handle, and only "Unknown Error".
    no_handle = {**lost, pynvml.NVML_ERROR_UNKNOWN: "[Unable to determine the device handle]"}
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu: dict[str, Any] = {"index": index, "uuid": "", "lost": None, "load": None}
        handle = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu["uuid"] = _optional("nvmlDeviceGetUUID", handle) or ""
            gpu["load"] = _describe_load(handle)
        except pynvml.NVMLError as error:
            # NVML counts the GPUs that a cgroup keeps for other jobs. CUDA does not.
            if handle is None and error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                continue
            gpu["lost"] = (no_handle if handle is None else lost).get(error.value)
        gpus.append(gpu)
    return gpus


def _describe_load(handle: object) -> dict[str, Any]:
    """Return the fields of a `Load`. This raises under MIG, where NVML reports no utilization."""
    rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    # Version 1 counts the driver's reserve as used, but drivers before 510 have no version 2.
    memory = _optional("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    memory = memory or _optional("nvmlDeviceGetMemoryInfo", handle)
    # Drivers before 535 have only the second name, which NVIDIA is going to remove.
    reasons = _optional("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:
        reasons = _optional("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    return {
        "busy": rates.gpu > 0,
        "moves_memory": rates.memory > 0,
        "utilization": rates.gpu / 100,
        "used": memory.used if memory else None,
        "total": memory.total if memory else None,
        "clock": _optional("nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM),
        "slowdown": _slowdown(reasons or 0),
    }


def _optional(function: str, *arguments: object) -> Any:
    """Return None for what the GPU, its driver or this release of pynvml does not offer."""
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError):
        return None


def _slowdown(reasons: int) -> str:
    # Heat comes first, because a hardware thermal slowdown sets the general bit too.
    if reasons & (_SOFTWARE_THERMAL | _HARDWARE_THERMAL):
        return "heat"
    return "hardware" if reasons & (_HARDWARE_SLOWDOWN | _POWER_BRAKE) else ""


def _end_with_supervisor() -> None:
    """Exit when our input is closed, even if the main thread is stuck in the driver."""
    poller = select.poll()
    poller.register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    pynvml = _load(sys.argv[1])
    started = False
    for _ in sys.stdin:
        try:
            if not started:
                pynvml.nvmlInit()
                started = True
            print(json.dumps({"gpus": _describe_all()}), flush=True)
        except pynvml.NVMLError as error:
            print(json.dumps({"error": str(error)}), flush=True)
