"""Reads and checks the platform's three config files."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job import settings
from trainlaunch.job.arguments import check_total
from trainlaunch.job.documents import decode_value, read_object

HYPERPARAMETERS = "hyperparameters.json"
RESOURCES = "resourceconfig.json"
CHANNELS = "inputdataconfig.json"

_NAMES = ("program", "submit_directory", "job_name", "region", "s3_output")


@dataclass(frozen=True)
class Config:
    """What the files hold. The hyperparameters are still encoded as text."""

    hyperparameters: Mapping[str, Any]
    resources: Mapping[str, Any]
    channels: Mapping[str, Any]
    # If true, a distribution spans all instance groups, and ranks follow the hosts' sorted names.
    spans_groups: bool = False
    # If true, the job came through `sdk.attach`, so the script is not shown our settings.
    is_attached: bool = False
    # The file to install from, where the job names one.
    requirements: str | None = None

    @property
    def instance_types(self) -> dict[str, str]:
        """The instance type of each host that is in an instance group."""
        groups = self.resources.get("instance_groups") or []
        return {host: str(g.get("instance_type") or "") for g in groups for host in g["hosts"]}

    def __post_init__(self) -> None:
        # This refuses oversized hyperparameters before any other work is spent on them.
        _decode_values(self.hyperparameters)


def read_config(folder: Path) -> Config:
    if not folder.is_dir():
        raise JobError(
            f"There is no job here: {folder} does not exist. SageMaker puts {HYPERPARAMETERS}, "
            f"{RESOURCES} and {CHANNELS} there. Elsewhere, use `trainlaunch run SCRIPT`."
        )
    resources = read_object(folder / RESOURCES)
    try:
        _check_resources(resources)
    except ValueError as fault:
        raise JobError(f"{folder / RESOURCES}: {fault}") from None
    channels = read_object(folder / CHANNELS) if (folder / CHANNELS).exists() else {}
    return Config(read_object(folder / HYPERPARAMETERS), resources, channels)


def _check_resources(resources: Mapping[str, Any]) -> None:
    hosts = _host_names(resources.get("hosts"), '"hosts"')
    if resources.get("current_host") not in hosts:
        raise ValueError(
            f'"current_host" is {resources.get("current_host")!r}, which is not in "hosts" '
            f"({', '.join(hosts)}). Set it to one of them."
        )
    for key in ("current_instance_type", "current_group_name", "network_interface_name"):
        if not isinstance(resources.get(key), str | None):
            raise ValueError(f'"{key}" is {resources[key]!r}. Make it a name, or leave it out.')
    groups = resources.get("instance_groups") or []
    if not isinstance(groups, list) or not all(
        isinstance(group, dict) and isinstance(group.get("instance_group_name"), str)
        for group in groups
    ):
        raise ValueError(
            '"instance_groups" is malformed. Make it a list of objects, each with an '
            '"instance_group_name" and "hosts".'
        )
    known = set(hosts)
    for group in groups:
        key = f'"hosts" of the instance group {group["instance_group_name"]}'
        if strangers := set(_host_names(group.get("hosts"), key)) - known:
            raise ValueError(
                f'{key} names {", ".join(sorted(strangers))}, not in the job\'s "hosts". '
                "List each host in both."
            )


def _host_names(hosts: object, key: str) -> list[str]:
    if not (isinstance(hosts, list) and hosts and all(h and isinstance(h, str) for h in hosts)):
        raise ValueError(f'{key} is {hosts!r}. Make it a list of names, such as ["algo-1"].')
    if len(set(hosts)) < len(hosts):
        raise ValueError(f"{key} names a host twice. List each once.")
    return hosts


def decode_hyperparameters(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Decode every value, and convert the platform's own to the types that they must have."""
    decoded = _decode_values(encoded)
    for name, value in decoded.items():
        key = name.removeprefix("sagemaker_")
        if key == name or key.startswith("trainlaunch_") or value is None:
            continue
        try:
            if key in _NAMES and not isinstance(value, str):
                decoded[name] = str(encoded[name])  # A job may be named 2024 or 1e5.
            elif key.endswith("_enabled"):
                decoded[name] = value != "" and settings.boolean(value)
            elif key in ("mpi_num_of_processes_per_host", "mpi_num_processes"):
                decoded[name] = settings.whole_number(1)(value)
            elif key == "container_log_level":
                decoded[name] = _log_level(value)
            elif key == "distribution_instance_groups" and not isinstance(value, list):
                decoded[name] = [settings.text(value)]
        except ValueError as wanted:
            raise JobError(
                f"Bad value {value!r} in the hyperparameter {name}. Set it to {wanted}."
            ) from None
    return decoded


def _decode_values(encoded: Mapping[str, Any]) -> dict[str, Any]:
    decoded = {name: decode_value(name, value) for name, value in encoded.items()}
    check_total(decoded)
    return decoded


def _log_level(value: object) -> int:
    named = logging.getLevelName(str(value).strip().upper())
    return named if isinstance(named, int) else settings.whole_number(0, 50)(value)
