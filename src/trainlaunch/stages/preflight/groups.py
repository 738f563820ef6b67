"""Connects one rank of the preflight to the others: to the store, its device and the process
groups.
"""

import importlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainlaunch.hardware.gpus import KERNELS_REMEDY, missing_kernels
from trainlaunch.stages.preflight import results
from trainlaunch.stages.preflight.contract import PreflightConfig, PreflightError, Remark, say

_LAST_LOOK = timedelta(seconds=3)
_PREFIX = "preflight"

_DEVICE_ADVICE = "Run `trainlaunch doctor` in the image. If it passes, start the job again."


@dataclass(frozen=True)
class DeviceGroup:
    """A device, and the back end that moves its tensors."""

    backend: str
    device: Any
    # This returns when the device has finished all its queued work.
    finish: Callable[[], object] = lambda: None
    group: Any = None

    @property
    def on_cpu(self) -> bool:
        return self.backend == "gloo"


class StoreExchange:
    """Lets ranks exchange values through the job's store, and not the collectives under test."""

    def __init__(self, config: PreflightConfig) -> None:
        self.config = config
        self.rank = _number("RANK", "RANK")
        self.world = _number("WORLD_SIZE", "SIZE")
        self.local_rank = _number("LOCAL_RANK", "LOCAL_RANK")
        self.host = config.host
        # torch's timeout is longer than ours, because only ours can say which rank is behind.
        self.torch_timeout = timedelta(seconds=config.timeout + 60)
        # Each rank's host. `open` fills this in.
        self.hosts: list[str] = []
        self.step = "the rendezvous"
        self._steps = 0
        self._gathers = 0

    def open(self) -> None:
        # `init_process_group` makes this same call.
        meeting = dist.rendezvous("env://", self.rank, self.world, timeout=self.torch_timeout)
        self.store = next(meeting)[0]
        self._notes = dist.PrefixStore(_PREFIX, self.store)
        self.hosts = self.gather(self.host)

    def begin(self, step: str) -> None:
        """Record in the store that this rank has reached `step`, for `overdue` to read."""
        self.step = step
        self._steps += 1
        self._notes.set(f"step/{self.rank}", json.dumps([self.host, self._steps, step]))

    def gather(self, value: object = None) -> list[Any]:
        """Return every rank's value.

        This counts as a step, so a rank that waits here is ahead of one that has not arrived.
        """
        self.begin(self.step)
        self._gathers += 1
        key = str(self._gathers)
        self._notes.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            values = b",".join(self._notes.get(f"{key}/{rank}") for rank in range(self.world))
            self._notes.set(key, b"[" + values + b"]")
        return list(json.loads(self._notes.get(key)))

    def overdue(self) -> PreflightError:
        """Find out which ranks are behind. A stuck thread holds the store, so connect anew."""
        try:
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            notes = dist.PrefixStore(_PREFIX, dist.TCPStore(address, port, timeout=_LAST_LOOK))
            # Unlike `get`, this does not wait for a missing key.
            found = [notes.compare_set(f"step/{rank}", "", "[]") for rank in range(self.world)]
        except RuntimeError:
            what = f"preflight_timeout ({self.config.timeout:g} s) ran out. No store answers."
            return PreflightError(what, "Look in that host's log.", self.config.hosts[0])
        # A rank that has recorded no step is assumed to be where an even split of the ranks would
        # put it.
        hosts = self.config.hosts
        places = [
            json.loads(note) or (hosts[rank * len(hosts) // self.world], 0, "start-up")
            for rank, note in enumerate(found)
        ]
        steps = [(number, name) for _, number, name in places]
        return results.laggards(self.config.timeout, [host for host, *_ in places], steps)


def load_stack(device: str) -> str:
    """Import what the device needs, and return its back end. Call this on the main thread."""
    # These variables would make XLA round our sums.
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
    """Check the devices and join the process groups. Return the CPU's, then the accelerator's."""
    exchange.begin("the device check")
    accelerator = _cuda(exchange) if backend == "nccl" else None
    exchange.begin("init_process_group")
    # XLA's and Neuron's back ends start their runtimes only as the default group's sole back end.
    # Gloo then gets a second group.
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


def _number(name: str, mpi_name: str) -> int:
    return int(os.environ.get(name) or os.environ[f"OMPI_COMM_WORLD_{mpi_name}"])


def _cuda(exchange: StoreExchange) -> DeviceGroup:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if exchange.local_rank >= count:
        build = "" if torch.version.cuda else ", as it was built without CUDA"
        what = (
            f"GPU {exchange.local_rank} is missing: torch {torch.__version__} sees {count}{build}."
        )
        raise PreflightError(what, _DEVICE_ADVICE, exchange.host, exchange.rank)
    torch.cuda.set_device(exchange.local_rank)
    gpu, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if what := missing_kernels(gpu, capability, torch.cuda.get_arch_list()):
        raise PreflightError(what, KERNELS_REMEDY, exchange.host, exchange.rank)
    return DeviceGroup("nccl", torch.device("cuda", exchange.local_rank), torch.cuda.synchronize)


def _xla(exchange: StoreExchange) -> DeviceGroup | None:
    """Return XLA's group, or None on a CPU, where XLA makes each rank a world of one."""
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
        raise PreflightError(f"{what}.", _DEVICE_ADVICE, exchange.host, exchange.rank)
    _check_arithmetic(exchange, device_group)
    if exchange.rank == 0:
        say(Remark(f"{what}, so the preflight tests collectives on Gloo alone.", is_warning=True))
    return None


def _check_arithmetic(exchange: StoreExchange, device_group: DeviceGroup) -> None:
    """Test the device alone. In a collective, one bad device would spoil every rank's sums."""
    # These numbers are small enough to be exact in any precision.
    index = torch.arange(128)
    ones = (index[:, None] >= index).float().to(device_group.device)
    if not torch.equal((ones @ ones.T).cpu(), torch.minimum(index[:, None], index).float() + 1):
        what = f"A matrix product on {device_group.device} gave wrong values."
        raise PreflightError(what, _DEVICE_ADVICE, exchange.host, exchange.rank)
