"""Writes the text of the Compose file for a local run in containers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainlaunch.errors import JobError
from trainlaunch.job.paths import Paths
from trainlaunch.job.placement import Placement
from trainlaunch.job.settings import VARIABLE_PREFIX
from trainlaunch.local.description import Description
from trainlaunch.local.layout import Layout

# Each host copies the code from here, as it would download it on SageMaker.
SOURCE = Path("/opt/ml/source")
# These services give the output folders to the image's user, and afterwards back to the caller.
LEND, TAKE_BACK = "lend-outputs", "take-outputs-back"
_OUTPUTS = Path("/outputs")
_IN_CONTAINERS = Placement(compose_run=True)
_TERMINAL_VARIABLES = ("TERM", "COLORTERM")

Service = dict[str, Any]


@dataclass(frozen=True)
class Project:
    name: str
    image: str
    # The image's USER, which is empty for root.
    user: str
    shared_memory: int
    # For each host, the GPUs that it gets.
    gpus: Sequence[Sequence[str]]
    placement: Placement = _IN_CONTAINERS

    def container(self, service: str) -> str:
        return f"{self.name}-{service}"


@dataclass(frozen=True)
class _Reference:
    """A value that Compose takes from a variable of its own, so that it is not in the file."""

    variable: str


def compose_variables(description: Description) -> dict[str, str]:
    """Return the variables of --env, renamed so that one like DOCKER_HOST misleads no command."""
    for name, value in description.variables.items():
        try:
            os.fsencode(value).decode()
        except UnicodeError:
            raise JobError(
                f"Docker cannot take the value of {name}: it is not UTF-8. Correct --env."
            ) from None
    return {_carrier(name): value for name, value in description.variables.items()}


def _carrier(name: str) -> str:
    return f"_TRAINLAUNCH_ENV_{name}"


def address_service(host: str) -> str:
    return f"{host}-address"


def compose_file(
    project: Project, description: Description, layout: Layout, environ: Mapping[str, str]
) -> str:
    # For a variable without a value, Compose passes on the value from its own environment.
    settings = {name: None for name in environ if name.startswith(VARIABLE_PREFIX)}
    terminal = _TERMINAL_VARIABLES if project.placement.terminals else ()
    # A lone rank would start a thread for each of the machine's cores, on every host.
    has_one_rank = (description.settings(environ).processes_per_host or 1) == 1
    share = str(max(1, len(os.sched_getaffinity(0)) // description.host_count))
    is_shared = description.host_count > 1 and has_one_rank and not any(project.gpus)
    variables = {
        **({"OMP_NUM_THREADS": share} if is_shared else {}),
        **settings,
        **{name: None for name in terminal if name in environ},
        **{name: _Reference(_carrier(name)) for name in description.variables},
        **project.placement.to_environ(),
    }
    code = [_bind(description.code, SOURCE, read_only=True), *_left_out(description.code, layout)]
    services = _ownership_services(project, description, layout)
    for host, gpus in zip(description.hosts, project.gpus, strict=True):
        services[host] = {
            "command": ["train"],
            "environment": variables,
            "volumes": [*code, *_folders(host, description, layout)],
            "shm_size": project.shared_memory,
            "network_mode": f"service:{address_service(host)}",
        }
        if gpus:
            devices = [{"driver": "nvidia", "device_ids": list(gpus), "capabilities": ["gpu"]}]
            services[host]["deploy"] = {"resources": {"reservations": {"devices": devices}}}
        # Docker forgets a container's name when it exits, and a slower host would then wait for
        # that name in vain. So an idle container holds each host's address until all have ended.
        services[address_service(host)] = {
            "entrypoint": ["sleep", "infinity"],
            "hostname": host,
            "networks": {"default": {"aliases": [host]}},
            "stop_signal": "SIGKILL",
        }
    for name, service in services.items():
        service.update(image=project.image, container_name=project.container(name))
    document = {"services": services, "networks": {"default": {"name": project.name}}}
    return yaml.safe_dump(_literal(document), sort_keys=False)


def _folders(host: str, description: Description, layout: Layout) -> list[Service]:
    inside, outside = Paths(), layout.paths(host)
    return [
        _bind(outside.config, inside.config, read_only=True),
        _bind(outside.output, inside.output),
        *(
            _bind(folder, place, read_only=place.parent == inside.channels)
            for place, folder in layout.folders(host, inside, description).items()
            if place != inside.code
        ),
    ]


def _left_out(code: Path, layout: Layout) -> list[Service]:
    """Return empty mounts that hide the outputs and virtual environments among the code."""
    hidden = sorted(layout.not_code(code))
    return [{"type": "tmpfs", "target": str(SOURCE / it.relative_to(code))} for it in hidden]


def _ownership_services(
    project: Project, description: Description, layout: Layout
) -> dict[str, Service]:
    """The job runs as the image's user, as on SageMaker, but its outputs must be the caller's."""
    shared = (layout.model, layout.data, layout.checkpoints)
    hosts = _OUTPUTS / layout.hosts.name
    places = [_OUTPUTS / folder.name for folder in shared] + [hosts / h for h in description.hosts]

    def chown(owner: str) -> Service:
        return {
            "entrypoint": ["chown", "-hR", owner, *map(str, places)],
            "user": "0",
            "network_mode": "none",
            "volumes": [_bind(path, _OUTPUTS / path.name) for path in (*shared, layout.hosts)],
        }

    # The owner is copied from a folder, as rootless Docker gives the caller another ID inside.
    services = {TAKE_BACK: chown(f"--reference={hosts}")}
    return {LEND: chown(project.user), **services} if project.user else services


def _bind(source: Path, target: Path, *, read_only: bool = False) -> Service:
    return {
        "type": "bind",
        "source": str(source),
        "target": str(target),
        "read_only": read_only,
        "bind": {"create_host_path": False},  # Without this, a colon in a path breaks the mount.
    }


def _literal(data: Any) -> Any:
    """Keep Compose from reading `$` as the start of a variable."""
    if isinstance(data, dict):
        return {key: _literal(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_literal(item) for item in data]
    if isinstance(data, _Reference):
        return f"${{{data.variable}}}"
    if not isinstance(data, str):
        return data
    try:
        return os.fsencode(data).decode().replace("$", "$$")
    except UnicodeError:
        raise JobError(f"Docker cannot take {data!r}: it is not UTF-8. Rename it.") from None
