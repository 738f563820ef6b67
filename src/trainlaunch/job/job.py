"""Everything that is known of a job before its code arrives.

There are two sources of a Job. `build_job` reads SageMaker's files, and `supervisor/torchrun` makes
one from torchrun's command line. The rest of the program does not ask which it was.
"""

import logging
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import Devices, usable_devices
from trainlaunch.hardware.machine import Machine
from trainlaunch.job import placement
from trainlaunch.job.arguments import script_arguments
from trainlaunch.job.config import RESOURCES, Config, decode_hyperparameters
from trainlaunch.job.packages import Stack, installed_stack, installed_version
from trainlaunch.job.paths import Paths
from trainlaunch.job.placement import Placement
from trainlaunch.job.runner_table import DEFAULT_RUNNER, RUNNERS
from trainlaunch.job.settings import (
    HYPERPARAMETER_PREFIX,
    Settings,
    read_settings,
    variable_warnings,
)
from trainlaunch.job.toolkit import read_contract
from trainlaunch.startup import STOP_SIGNALS


@dataclass(frozen=True)
class ExitRules:
    """What the platform around a job expects of its end. The defaults are for SageMaker."""

    stop_signals: tuple[signal.Signals, ...] = STOP_SIGNALS
    # The ranks get the very signal that stopped the job. Otherwise only SIGINT is passed on as it
    # is, and any other as SIGTERM.
    passes_signal_on: bool = False
    # A stopped job exits with 0 if its ranks have saved. A scheduler would take that for finished.
    stop_may_succeed: bool = True
    # After a success, idle background children may outlive the job.
    leaves_idle_children: bool = False


@dataclass(frozen=True)
class Job:
    name: str
    paths: Paths
    settings: Settings
    placement: Placement
    # The environment that we were started with.
    environ: Mapping[str, str]

    host: str
    hosts: tuple[str, ...]
    # The hosts on this host's control channel, in rank order. The first leads them.
    peers: tuple[str, ...]
    # The host of rank 0.
    master: str
    machine: Machine
    devices: Devices
    torch_version: str | None

    # The script gets these variables. With `adds_defaults` it also gets ours, such as NCCL_DEBUG.
    variables: Mapping[str, str]
    adds_defaults: bool = True
    exit_rules: ExitRules = ExitRules()
    warnings: tuple[str, ...] = ()
    # This host had run for so many seconds before it knew its job.
    age: float = 0.0

    # The remaining fields come from SageMaker's files. `platform` has the hyperparameters that are
    # not for the script, without their "sagemaker_" prefix.
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    platform: Mapping[str, Any] = field(default_factory=dict)
    in_distribution: bool = True
    instance_type: str = ""
    # By host, the types of all hosts that are in an instance group.
    instance_types: Mapping[str, str] = field(default_factory=dict)
    interface: str = ""
    program: str | None = None
    source: str = ""
    arguments: tuple[str, ...] = ()
    requirements: str | None = None
    # Where there are NeuronCores, this says which torch-neuronx the image has.
    neuron_stack: Stack | None = None
    # A bundle stands in for the image's entrypoint, or for ModelTrainer's script.
    replaces_shell: bool = False
    # We stand in for ModelTrainer's drivers. They also take a shell command in place of a program.
    replaces_drivers: bool = False
    command: str | None = None

    @property
    def log_level(self) -> int:
        return int(self.platform.get("container_log_level") or logging.INFO)

    @property
    def region(self) -> str | None:
        return self.environ.get("AWS_REGION") or self.variables.get("SAGEMAKER_REGION") or None

    @property
    def in_sdk_local_mode(self) -> bool:
        ours = self.placement.local_run or self.placement.compose_run
        return self.instance_type.startswith("local") and not ours


def build_job(config: Config, paths: Paths, environ: Mapping[str, str], machine: Machine) -> Job:
    hyperparameters = decode_hyperparameters(config.hyperparameters)
    if source := environ.get("SAGEMAKER_SUBMIT_DIRECTORY"):
        hyperparameters.setdefault("sagemaker_submit_directory", source)
    platform = {
        name.removeprefix("sagemaker_"): value
        for name, value in hyperparameters.items()
        if name.startswith("sagemaker_")
    }
    settings = read_settings(hyperparameters, environ)
    resources = config.resources
    host, hosts = resources["current_host"], tuple(resources["hosts"])
    instance_type = str(
        resources.get("current_instance_type") or platform.get("instance_type") or "local"
    )
    devices = usable_devices(instance_type, machine, environ)
    has_logical_cores = "trn2" in instance_type or "trn3" in instance_type
    contract = read_contract(
        paths,
        {k: v for k, v in hyperparameters.items() if _is_shown(k, v, config)},
        resources,
        config.channels,
        environ,
        # Scripts choose their device by these, so they count what is really there.
        gpus=machine.gpus,
        neuron_cores=devices.neuron_cores if has_logical_cores else machine.neuron_cores,
        distribute=RUNNERS.get(settings.runner or "", DEFAULT_RUNNER).is_distributed,
        spans_groups=config.spans_groups,
    )
    distributed = contract.distribution_hosts
    _check_groups(config, platform, paths)
    if contract.in_distribution and host not in distributed:
        raise JobError(
            f'{paths.config / RESOURCES}: {host} is not among the "hosts" of its instance group. '
            'Add it there, or correct "current_group_name".'
        )
    wanted = platform.get("network_interface_name") or resources.get("network_interface_name")
    interface = wanted if wanted in machine.interfaces else next(iter(machine.interfaces), "lo")
    warnings = variable_warnings(environ)
    if wanted and wanted != interface:
        warnings.append(f"There is no network interface {wanted} here. Using {interface}.")
    arguments = script_arguments(contract.hyperparameters, settings.args_style, contract.arguments)
    return Job(
        name=environ.get("TRAINING_JOB_NAME") or platform.get("job_name") or "",
        paths=paths,
        settings=settings,
        placement=Placement.from_environ(environ),
        environ={name: value for name, value in environ.items() if name != placement.VARIABLE},
        hyperparameters=contract.hyperparameters,
        platform=platform,
        host=host,
        hosts=hosts,
        peers=distributed if host in distributed else _without(hosts, distributed),
        master=contract.master,
        in_distribution=contract.in_distribution,
        instance_type=instance_type,
        instance_types=config.instance_types,
        machine=machine,
        devices=devices,
        interface=str(interface),
        program=contract.program,
        source=platform.get("submit_directory") or str(paths.code),
        arguments=(*arguments, *settings.args),
        variables=contract.variables,
        torch_version=installed_version("torch"),
        warnings=tuple(warnings),
        neuron_stack=installed_stack() if devices.neuron_cores else None,
        requirements=config.requirements,
    )


def _is_shown(name: str, value: object, config: Config) -> bool:
    if config.is_attached and name.startswith(HYPERPARAMETER_PREFIX):
        return False
    # The toolkit cannot take null for these; it means the same as leaving them out.
    typed = ("sagemaker_job_name", "sagemaker_distribution_instance_groups")
    return value is not None or name not in typed


def _without(hosts: tuple[str, ...], others: tuple[str, ...]) -> tuple[str, ...]:
    excluded = set(others)
    return tuple(host for host in hosts if host not in excluded)


def _check_groups(config: Config, platform: Mapping[str, Any], paths: Paths) -> None:
    known = [
        group["instance_group_name"] for group in config.resources.get("instance_groups") or []
    ]
    for name in platform.get("distribution_instance_groups") or []:
        if known and name not in known:
            raise JobError(
                f"The hyperparameter sagemaker_distribution_instance_groups names {name!r}, which "
                f"is not a group in {paths.config / RESOURCES}. Choose from: {', '.join(known)}."
            )
