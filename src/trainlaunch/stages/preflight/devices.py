"""Finds this rank's device, and joins the process groups."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainlaunch.hardware.gpus import KERNELS_REMEDY, missing_kernels
from trainlaunch.stages.preflight.contract import Fault, Remark, say
from trainlaunch.stages.preflight.store_exchange import StoreExchange

_REPLACE = "Run `trainlaunch doctor` in the image. If it passes, start the job again."


@dataclass(frozen=True)
class DeviceGroup:
    """A device, and the back end that moves its tensors."""

    backend: str
    device: Any
    # Returns when the device has done all that it was given.
    finish: Callable[[], object] = lambda: None
    group: Any = None

    @property
    def on_cpu(self) -> bool:
        return self.backend == "gloo"


def load_stack(device: str) -> str:
    """Import what the device needs, and return its back end. Call it on the main thread."""
    # They would round our sums.
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16"):
        os.environ.pop(name, None)
    if device == "neuron":
        importlib.import_module("torch_neuronx")
        if hasattr(torch, "neuron") and hasattr(dist.Backend, "NEURON"):
            return "neuron"
    if device in ("neuron", "xla"):
        importlib.import_module("torch_xla.distributed.xla_backend")
        return "xla"
    return "nccl" if device == "cuda" else "gloo"


def join(exchange: StoreExchange, backend: str) -> list[DeviceGroup]:
    """Return the CPU's group, and then the accelerator's."""
    exchange.begin("the device check")
    accelerator = _cuda(exchange) if backend == "nccl" else None
    exchange.begin("init_process_group")
    # XLA's and Neuron's back ends set their runtimes up as the default group, and alone.
    default = {"gloo": "cpu:gloo", "nccl": "cpu:gloo,cuda:nccl"}.get(backend, backend)
    timeout = exchange.torch_timeout
    store = dist.PrefixStore("default_pg", exchange.store)
    dist.init_process_group(
        default, store=store, rank=exchange.rank, world_size=exchange.world, timeout=timeout
    )
    gloo = None if "gloo" in default else dist.new_group(backend="gloo", timeout=timeout)
    exchange.begin("the device check")
    if backend == "xla":
        accelerator = _xla(exchange)
    elif backend == "neuron":
        accelerator = DeviceGroup(backend, "neuron", torch.neuron.synchronize)
    device_groups = [
        DeviceGroup("gloo", torch.device("cpu"), group=gloo),
        *filter(None, [accelerator]),
    ]
    for device_group in device_groups:
        _check_arithmetic(exchange, device_group)
    return device_groups


def _cuda(exchange: StoreExchange) -> DeviceGroup:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if exchange.local_rank >= count:
        build = "" if torch.version.cuda else ", as it was built without CUDA"
        what = (
            f"GPU {exchange.local_rank} is missing: torch {torch.__version__} sees {count}{build}."
        )
        raise Fault(what, _REPLACE, exchange.host, exchange.rank)
    torch.cuda.set_device(exchange.local_rank)
    gpu, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if what := missing_kernels(gpu, capability, torch.cuda.get_arch_list()):
        raise Fault(what, KERNELS_REMEDY, exchange.host, exchange.rank)
    return DeviceGroup("nccl", torch.device("cuda", exchange.local_rank), torch.cuda.synchronize)


def _xla(exchange: StoreExchange) -> DeviceGroup | None:
    from torch_xla import runtime
    from torch_xla.core import xla_model

    def finish() -> None:
        xla_model.mark_step()
        xla_model.wait_device_ops()

    device_group = DeviceGroup("xla", xla_model.xla_device(), finish)
    if runtime.world_size() == exchange.world:
        return device_group
    kind = runtime.device_type()
    what = f"XLA on {kind} sees {runtime.world_size()} of the {exchange.world} ranks"
    if kind != "CPU" or exchange.config.device == "neuron":
        raise Fault(f"{what}.", _REPLACE, exchange.host, exchange.rank)
    _check_arithmetic(exchange, device_group)
    if exchange.rank == 0:
        say(Remark(f"{what}, so the preflight tests collectives on Gloo alone.", is_warning=True))
    return None


def _check_arithmetic(exchange: StoreExchange, device_group: DeviceGroup) -> None:
    """A device that cannot multiply spoils every rank's sums, and only here is it alone."""
    # Small enough to be exact in any precision.
    index = torch.arange(128)
    ones = (index[:, None] >= index).float().to(device_group.device)
    if not torch.equal((ones @ ones.T).cpu(), torch.minimum(index[:, None], index).float() + 1):
        what = f"A matrix product on {device_group.device} gave wrong values."
        raise Fault(what, _REPLACE, exchange.host, exchange.rank)
