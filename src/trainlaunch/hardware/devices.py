"""Works out which devices a job can use.

Those are the devices that were found on the machine, or else those that the instance table lists,
without the ones that the user's variables hide.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

# `sdk` imports this file, and must work without psutil, which `machine.py` needs.
if TYPE_CHECKING:
    from trainlaunch.hardware.machine import Machine

# These types have no accelerator, so they need no row in the table.
_WITHOUT_TABLE = ("local", "ml.c", "ml.m", "ml.r", "ml.t3")


@dataclass(frozen=True)
class Instance:
    """One instance type's row in `instances.csv`."""

    gpus: int = 0
    # The number of logical cores, at the default `logical_core_size`.
    neuron_cores: int = 0
    logical_core_size: int = 1
    # The numbers of ranks on one host that Neuron's documentation allows.
    rank_counts: tuple[int, ...] = ()
    # EC2's maximum of EFA devices (for g7 and trn3, a lower bound). Only zero or not matters.
    efa: int = 0
    rdma: bool = False


@dataclass(frozen=True)
class Devices:
    gpus: int
    neuron_cores: int
    # The numbers of ranks on one host that Neuron's documentation allows, if it names any.
    rank_counts: tuple[int, ...]
    efa: bool
    rdma: bool
    # For messages, such as "on ml.p5.48xlarge" or "on this host".
    origin: str

    def fitting_counts(self, *, several_hosts: bool) -> tuple[int, ...]:
        """The `rank_counts` that this job can have. A job on several hosts must use every core."""
        documented = self.rank_counts[-1:] if several_hosts else self.rank_counts
        return tuple(count for count in documented if count <= self.neuron_cores)


@cache
def table() -> dict[str, Instance]:
    with Path(__file__).with_name("instances.csv").open(encoding="ascii") as file:
        return {
            row["type"]: Instance(
                gpus=int(row["gpus"]),
                neuron_cores=int(row["neuron_cores"]),
                logical_core_size=int(row["logical_core_size"] or 1),
                rank_counts=tuple(map(int, row["rank_counts"].split())),
                efa=int(row["efa"]),
                rdma=row["rdma"] == "yes",
            )
            for row in csv.DictReader(file)
        }


def lookup(instance_type: str) -> Instance:
    return table().get(instance_type, Instance())


def usable_devices(
    instance_type: str, machine: Machine | None, environ: Mapping[str, str]
) -> Devices:
    listed = lookup(instance_type)
    source = machine if machine and (machine.gpus or machine.neuron_cores) else listed
    gpus, cores = source.gpus, source.neuron_cores

    size = source.logical_core_size or listed.logical_core_size
    wanted_size = environ.get("NEURON_LOGICAL_NC_CONFIG", "").strip()
    if wanted_size in ("1", "2") and 2 in (size, listed.logical_core_size):
        cores = cores * size // int(wanted_size)
    rank_counts = listed.rank_counts if cores == listed.neuron_cores else ()

    visible_gpus = environ.get("CUDA_VISIBLE_DEVICES")
    if visible_gpus is not None:
        gpus = min(gpus, len(gpu_ids(visible_gpus)))
    cores = min(cores, len(core_ids(environ.get("NEURON_RT_VISIBLE_CORES", ""))) or cores)
    return Devices(
        gpus=gpus,
        neuron_cores=cores,
        rank_counts=rank_counts,
        efa=bool(listed.efa or (machine and machine.efa)),
        rdma=listed.rdma,
        origin=f"on {instance_type}" if instance_type in table() else "on this host",
    )


def visible_ids(machine: Machine, environ: Mapping[str, str]) -> tuple[str, ...]:
    """The host's names for the job's GPUs or NeuronCores, in the job's order."""
    gpus = gpu_ids(environ.get("CUDA_VISIBLE_DEVICES", ""))
    cores = core_ids(environ.get("NEURON_RT_VISIBLE_CORES", ""))
    return tuple(map(str, gpus or cores or range(machine.gpus or machine.neuron_cores)))


def gpu_ids(visible: str) -> list[str]:
    """Parse CUDA_VISIBLE_DEVICES, which CUDA reads up to the first invalid entry, such as -1."""
    entries = (entry.strip() for entry in visible.split(","))
    return list(itertools.takewhile(re.compile(r"\d|GPU-|MIG-").match, entries))


def core_ids(ranges: str) -> list[int]:
    """Parse NEURON_RT_VISIBLE_CORES, such as "0-3,8"."""
    spans = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", ranges)
    ends = (sorted((int(first), int(last or first))) for first, last in spans)
    return [core for low, high in ends for core in range(low, high + 1)]


def is_known(instance_type: str) -> bool:
    return instance_type in table() or instance_type.startswith(_WITHOUT_TABLE)


def usual_ranks(instance_type: str) -> int:
    """Return the default number of ranks on a host of this type, which is one for each device."""
    listed = lookup(instance_type)
    return listed.gpus or listed.neuron_cores or 1
