"""Finds this rank's device, and joins the process groups."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainlaunch.stages.preflight.store_exchange import StoreExchange
from trainlaunch.stages.preflight.contract import Finding, say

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


def join(board: StoreExchange, backend: str) -> list[DeviceGroup]:
    """Return the CPU's lane, and then the accelerator's."""
    board.begin("the device check")
    accelerator = _cuda(board) if backend == "nccl" else None
    board.begin("init_process_group")
    # XLA's and Neuron's back ends set their runtimes up as the default group, and alone.
    default = {"gloo": "cpu:gloo", "nccl": "cpu:gloo,cuda:nccl"}.get(backend, backend)
    timeout = board.torch_timeout
    store = dist.PrefixStore("default_pg", board.store)
    dist.init_process_group(
        default, store=store, rank=board.rank, world_size=board.world, timeout=timeout
    )
    gloo = None if "gloo" in default else dist.new_group(backend="gloo", timeout=timeout)
    board.begin("the device check")
    if backend == "xla":
        accelerator = _xla(board)
    elif backend == "neuron":
        accelerator = DeviceGroup(backend, torch.device("neuron"), torch.neuron.synchronize)
    lanes = [DeviceGroup("gloo", torch.device("cpu"), group=gloo), *filter(None, [accelerator])]
    for lane in lanes:
        _check_arithmetic(board, lane)
    return lanes


def _cuda(board: StoreExchange) -> DeviceGroup:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if board.local_rank >= count:
        build = "" if torch.version.cuda else ", as it was built without CUDA"
        what = f"GPU {board.local_rank} is missing: torch {torch.__version__} sees {count}{build}."
        raise Finding(what, _REPLACE, board.host, board.rank)
    torch.cuda.set_device(board.local_rank)
    return DeviceGroup("nccl", torch.device("cuda", board.local_rank), torch.cuda.synchronize)


def _xla(board: StoreExchange) -> DeviceGroup | None:
    from torch_xla import runtime
    from torch_xla.core import xla_model

    def finish() -> None:
        xla_model.mark_step()
        xla_model.wait_device_ops()

    lane = DeviceGroup("xla", xla_model.xla_device(), finish)
    if runtime.world_size() == board.world:
        return lane
    kind = runtime.device_type()
    what = f"XLA on {kind} sees {runtime.world_size()} of the {board.world} ranks"
    if kind != "CPU" or board.order.device == "neuron":
        raise Finding(f"{what}.", _REPLACE, board.host, board.rank)
    _check_arithmetic(board, lane)
    if board.rank == 0:
        say(f"warning: {what}, so the preflight tests collectives on Gloo alone.")
    return None


def _check_arithmetic(board: StoreExchange, lane: DeviceGroup) -> None:
    """A device that cannot multiply spoils every rank's sums, and only here is it alone."""
    # Small enough to be exact in any precision.
    index = torch.arange(128)
    ones = (index[:, None] >= index).float().to(lane.device)
    if not torch.equal((ones @ ones.T).cpu(), torch.minimum(index[:, None], index).float() + 1):
        what = f"A matrix product on {lane.device} gave wrong values."
        raise Finding(what, _REPLACE, board.host, board.rank)
