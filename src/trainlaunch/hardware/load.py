"""Reads how busy the job's devices are, from NVML or `neuron-monitor`."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlaunch.hardware.devices import core_ids, gpu_ids, usable_devices
from trainlaunch.hardware.gpus import GpuReport, ask_nvml, nvml_tool
from trainlaunch.hardware.machine import NEURON_TOOLS, Machine
from trainlaunch.hardware.tool import DeviceTool

# Together with the wait for a killed child, this keeps a reading within 10 s.
_TIMEOUT = 9.0
_NEURON_CONFIG = Path(__file__).with_name("neuron-monitor.json")


@dataclass(frozen=True)
class Load:
    """The load of one GPU or NeuronCore over the last second or less. What is unknown is None."""

    # A kernel ran on the device.
    busy: bool
    # The device's memory was read or written. That tells real work from an NCCL kernel that waits,
    # which also counts as `busy`. Neuron does not report it.
    moves_memory: bool | None
    # Bytes of memory in use, without the driver's reserve if the driver reports that separately.
    used: int | None
    # The share of the time in which a kernel ran, from 0 to 1.
    utilization: float | None = None
    # Bytes of memory that the device has.
    total: int | None = None
    # The SM clock, in MHz.
    clock: int | None = None
    # Why the clock is throttled: "heat" or "hardware". Empty for normal reasons such as the power
    # cap.
    slowdown: str = ""
    # The host's number for the device, whatever the job calls it.
    index: int = 0


class LoadReader:
    """Reads the load of the devices that the job can see. Close it to end its child process."""

    def __init__(self, machine: Machine, environ: Mapping[str, str]) -> None:
        # The driver's message for each GPU that was lost at the last reading, by the GPU's index.
        self.lost: dict[int, str] = {}
        self._environ = environ
        self._devices = usable_devices("", machine, environ)
        self._tool: DeviceTool | None = None
        if self._devices.gpus:
            with suppress(OSError):
                self._tool = nvml_tool(environ)
        elif self._devices.neuron_cores:
            self._tool = _neuron_monitor(environ)

    def read(self) -> list[Load] | None:
        """Return each device's load, or None if they cannot be read. This blocks for up to 10 s."""
        if not (self._devices.gpus or self._devices.neuron_cores):
            return []
        read = self._read_gpus if self._devices.gpus else self._read_cores
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            return read(self._tool) if self._tool else None
        return None

    def close(self) -> None:
        """End the child and any reading that is under way. Later readings give None."""
        if self._tool:
            self._tool.close()

    def _read_gpus(self, tool: DeviceTool) -> list[Load] | None:
        gpus = ask_nvml(tool, _TIMEOUT)
        if (visible := self._environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            gpus = list(_visible_gpus(gpus, visible))
        self.lost = {gpu["index"]: gpu["lost"] for gpu in gpus if gpu["lost"]}
        loads = [Load(**gpu["load"], index=gpu["index"]) for gpu in gpus if gpu["load"]]
        return loads if loads and len(loads) == len(gpus) else None

    def _read_cores(self, tool: DeviceTool) -> list[Load]:
        # The first report comes at once, and covers no time.
        load, used = _core_figures(tool.second_report(_TIMEOUT))
        visible = core_ids(self._environ.get("NEURON_RT_VISIBLE_CORES", ""))
        cores = visible or sorted({*range(self._devices.neuron_cores), *load})
        return [Load(load[n] > 0, None, used[n], index=n) for n in cores]


def _visible_gpus(gpus: list[GpuReport], visible: str) -> Iterator[GpuReport]:
    """The GPUs that CUDA_VISIBLE_DEVICES selects, by number or by the beginning of a UUID.

    CUDA stops at the first entry that names no GPU. It numbers only the GPUs that the process may
    use, so its numbers are not always the host's.
    """
    for name in gpu_ids(visible):
        found = [
            gpu for n, gpu in enumerate(gpus) if name == str(n) or gpu["uuid"].startswith(name)
        ]
        if len(found) != 1:
            return
        yield found[0]


def _neuron_monitor(environ: Mapping[str, str]) -> DeviceTool:
    name = "neuron-monitor"
    program = shutil.which(name, path=f"{environ.get('PATH', '')}:{NEURON_TOOLS}") or name
    return DeviceTool((program, "-c", str(_NEURON_CONFIG)), environ)


def _core_figures(report: Any) -> tuple[Counter[int], Counter[int]]:
    """Add up each core's utilization and memory over all the processes in a report."""
    if error := report.get("neuron_hardware_info", {}).get("error"):
        raise ValueError(error)
    load: Counter[int] = Counter()
    used: Counter[int] = Counter()
    for process in report["neuron_runtime_data"] or ():
        if error := process.get("error") or process["report"]["neuroncore_counters"].get("error"):
            raise ValueError(error)
        for core, figures in process["report"]["neuroncore_counters"]["neuroncores_in_use"].items():
            load[int(core)] += figures["neuroncore_utilization"]
        memory = process["report"].get("memory_used", {}).get("neuron_runtime_used_bytes") or {}
        by_core = (memory.get("usage_breakdown") or {}).get("neuroncore_memory_usage") or {}
        for core, parts in by_core.items():
            used[int(core)] += sum(parts.values())
    return load, used
