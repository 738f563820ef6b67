"""A Job from torchrun's command line. It has no code to fetch, and nothing of SageMaker's."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainlaunch.hardware.devices import usable_devices
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.gathering import Gathering, Invitation
from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version
from trainlaunch.job.paths import Paths, make_private
from trainlaunch.job.placement import Placement
from trainlaunch.job.settings import VARIABLE_PREFIX, Settings, variable_warnings

# The command line takes their place, or they need SageMaker's folders.
_IGNORED = (
    *("runner", "processes_per_host", "install", "installer", "module", "args_style", "args"),
    *("join_timeout", "share_checkpoints", "compile_cache"),
    *("neuron_precompile", "neuron_precompile_args"),
)
_NEED_ALL_HOSTS = ("max_restarts", "hang_timeout", "check_order", "preflight")


def dropin_job(
    gathering: Gathering,
    given: Settings,
    placement: Placement,
    environ: Mapping[str, str],
    machine: Machine,
    age: float,
) -> Job:
    host = gathering.hosts[gathering.node_rank]
    devices = usable_devices("", machine, environ)
    settings, warnings = _settings(gathering, given, environ, on_neuron=bool(devices.neuron_cores))
    return Job(
        name=gathering.invitation.job,
        paths=record_paths(gathering.invitation, gathering.options.log_dir),
        settings=settings,
        placement=placement,
        environ=environ,
        hyperparameters={},
        platform={},
        host=host,
        hosts=gathering.hosts,
        peers=(host,) if gathering.apart else gathering.hosts,
        master=gathering.hosts[0],
        in_distribution=True,
        instance_type="",
        instance_types={},
        machine=machine,
        devices=devices,
        interface="",
        program=None,
        source="",
        arguments=(),
        variables={},
        torch_version=installed_version("torch"),
        warnings=tuple(warnings),
        gathering=gathering,
        age=age,
    )


def record_paths(invitation: Invitation, log_dir: str) -> Paths:
    """A job's hosts on one machine choose the same folder, so that `report` shows them all."""
    if log_dir not in ("", os.devnull):
        return Paths(Path(log_dir, invitation.job).absolute(), Path.cwd(), is_sagemakers=False)
    base = Path(tempfile.gettempdir(), f"trainlaunch-{invitation.job}")
    try:
        make_private(base)
    except OSError:  # Another user has that name. Only the job's hosts can work this one out.
        base = Path(f"{base}-{hashlib.sha256(invitation.token.encode()).hexdigest()[:12]}")
    return Paths(base, Path.cwd(), is_sagemakers=False, is_temporary=True)


def _settings(
    gathering: Gathering, given: Settings, environ: Mapping[str, str], *, on_neuron: bool
) -> tuple[Settings, list[str]]:
    options, warnings = gathering.options, variable_warnings(environ)
    settings, ignored = _without(given, _IGNORED)
    if ignored:
        names = ", ".join(VARIABLE_PREFIX + name.upper() for name in ignored)
        warnings.append(f"These have no effect under trainlaunch torchrun: {names}.")
    settings = replace(
        settings,
        processes_per_host=len(gathering.commands),
        max_restarts=options.max_restarts,
        # The hosts have just met, so one that does not appear has been lost.
        join_timeout=settings.host_timeout,
        share_checkpoints=False,
        compile_cache="none",
    )
    if options.shutdown_timeout is not None and f"{VARIABLE_PREFIX}STOP_GRACE" not in environ:
        settings = replace(settings, stop_grace=options.shutdown_timeout)
    if gathering.apart:
        settings, lost = _without(settings, _NEED_ALL_HOSTS)
        lacks = f", and does without {', '.join(lost)}" if lost else ""
        warnings.append(
            f"This host is supervised alone, as {gathering.apart}. It will not learn why another "
            f"host fails{lacks}."
        )
    if settings.warm_start and (options.binds or on_neuron):
        settings = replace(settings, warm_start=False)
        warnings.append("Starting cold: a warm rank would not be bound to its own cores.")
    return settings, warnings


def _without(settings: Settings, names: tuple[str, ...]) -> tuple[Settings, list[str]]:
    """Put these back to their defaults, and say which that has changed."""
    usual = {name: getattr(Settings(), name) for name in names}
    changed = [name for name in names if getattr(settings, name) != usual[name]]
    return replace(settings, **usual), changed
