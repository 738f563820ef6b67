"""Reads a job of SDK v3's ModelTrainer, which describes its code in files, not hyperparameters.

The SDK starts the script through programs of its own, called drivers. Under `attach` we take their
place, and give the script the arguments and variables that they would.
"""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import is_known, usual_ranks
from trainlaunch.job.arguments import script_arguments
from trainlaunch.job.config import Config
from trainlaunch.job.documents import decode_value, read_object
from trainlaunch.job.job import Job
from trainlaunch.job.paths import REQUIREMENTS, Paths
from trainlaunch.job.settings import HYPERPARAMETER_PREFIX, VARIABLE_PREFIX

# These are the SDK's two channels, and the files in the first one.
DRIVERS, CODE = "sm_drivers", "code"
SOURCE, DISTRIBUTED = "sourcecode.json", "distributed.json"
_GROUPS = "sagemaker_distribution_instance_groups"
_COUNTS = (
    f"{HYPERPARAMETER_PREFIX}processes_per_host",
    f"{VARIABLE_PREFIX}PROCESSES_PER_HOST",
    "sagemaker_mpi_num_of_processes_per_host",
)

_PROGRAMS = "SM_PYTHON_CMD=$(command -v python3); SM_PIP_CMD=$(command -v pip3 || command -v pip)"
# SM_TRAINING_ENV repeats these, each under its name in lower case.
_REPEATED = (
    "CURRENT_HOST",
    "CURRENT_INSTANCE_TYPE",
    "HOSTS",
    "MASTER_ADDR",
    "MASTER_PORT",
    "INPUT_DATA_CONFIG",
    "INPUT_CONFIG_DIR",
    "INPUT_DATA_DIR",
    "INPUT_DIR",
    "LOG_LEVEL",
    "MODEL_DIR",
    "NETWORK_INTERFACE_NAME",
    "NUM_CPUS",
    "NUM_GPUS",
    "NUM_NEURONS",
    "OUTPUT_DATA_DIR",
    "RESOURCE_CONFIG",
)


def replaces_drivers(config: Config, paths: Paths) -> bool:
    """True if the SDK's drivers would have started the script, had `attach` not been used.

    The SDK's tuner sends the drivers too, but lets the image's toolkit start the script.
    """
    if not (config.is_attached and (paths.channels / DRIVERS / SOURCE).is_file()):
        return False
    return CODE in config.channels or "sagemaker_submit_directory" not in config.hyperparameters


def with_model_trainer(config: Config, paths: Paths, environ: Mapping[str, str]) -> Config:
    """Translate the SDK's files to hyperparameters. The job's own values and variables win."""
    drivers = paths.channels / DRIVERS
    if not (drivers / SOURCE).is_file():
        return config
    source = read_object(drivers / SOURCE)
    for_drivers = replaces_drivers(config, paths)
    # The SDK starts no driver for a command of the user's.
    is_theirs = for_drivers and source.get("command")
    platform, settings = ({}, {}) if is_theirs else _distribution(drivers / DISTRIBUTED)
    counted = any(name in config.hyperparameters or name in environ for name in _COUNTS)
    if platform.get("mpi_enabled") and not (counted or settings["processes_per_host"]):
        settings["processes_per_host"] = _leaders_ranks(config)
    platform["program"] = source.get("entry_script")
    if source.get("source_dir"):
        platform["submit_directory"] = str(paths.channels / CODE)
    requirements = _requirements(source, config, paths)
    if not config.is_attached:
        # By now, the SDK's own script has installed `requirements`.
        settings.update(
            args_style="json", install="none", args=_listed_words(source, "args", drivers)
        )
    elif for_drivers and not requirements:
        settings["install"] = "none"
    defaults = {f"sagemaker_{name}": value for name, value in platform.items()} | {
        HYPERPARAMETER_PREFIX + name: value
        for name, value in settings.items()
        if VARIABLE_PREFIX + name.upper() not in environ
    }
    encoded = {name: json.dumps(value) for name, value in defaults.items() if value}
    # SM_MASTER_ADDR, SM_HOST_COUNT and SM_CURRENT_HOST_RANK follow the sorted names of all hosts,
    # so the ranks must too.
    groups = [
        {**group, "hosts": sorted(group["hosts"])}
        for group in config.resources.get("instance_groups") or []
    ]
    return replace(
        config,
        hyperparameters={**encoded, **config.hyperparameters},
        resources={**config.resources, "instance_groups": groups},
        spans_groups=True,
        requirements=requirements,
    )


def as_under_drivers(job: Job, config: Config) -> Job:
    """Give the job the arguments, variables and folder that the drivers would have given it.

    `config` is the job's own, without what `with_model_trainer` adds.
    """
    source = read_object(job.paths.channels / DRIVERS / SOURCE)
    given = {
        name: decode_value(name, value)
        for name, value in config.hyperparameters.items()
        if not name.startswith(HYPERPARAMETER_PREFIX)
    }
    command = " ".join(str(source.get("command") or "").split()) or None
    # The drivers read each value as JSON a second time.
    words = [w for k, v in given.items() for w in (f"--{k}", _spell(decode_value(k, v)))]
    arguments = script_arguments(given, job.settings.args_style, words)
    if command:
        arguments = tuple(_listed_words(source, "args", job.paths.channels / DRIVERS))
        # The SDK's shell script defines these two.
        if "SM_PYTHON_CMD" in command or "SM_PIP_CMD" in command:
            command = f"{_PROGRAMS}; {command}"
    folder = str(source.get("source_dir") or "")
    code = job.paths.channels / CODE if folder else Path.cwd()
    return replace(
        job,
        paths=replace(job.paths, own_code=code),
        source=str(code / os.path.basename(folder) if folder.endswith(".tar.gz") else code),
        program=source.get("entry_script"),
        command=command,
        arguments=(*arguments, *job.settings.args),
        variables=_driver_variables(job, config, source, given),
        replaces_drivers=True,
    )


def _requirements(source: Mapping[str, Any], config: Config, paths: Paths) -> str | None:
    """Return the file that we must install from in place of the usual ones, if there is one."""
    named: str | None = source.get("requirements") if config.is_attached else None
    if not replaces_drivers(config, paths):
        # A tuner's job installs requirements.txt anyway, and setup.py with it.
        return None if named in ("auto", REQUIREMENTS) else named
    if named == "auto":  # JumpStart sets this value.
        return REQUIREMENTS if (paths.channels / CODE / REQUIREMENTS).exists() else None
    return named


def _leaders_ranks(config: Config) -> int | None:
    """Return the first host's number of devices, or None if each host can count its own.

    The SDK starts that many MPI ranks on every host. A host of another type can only look it up.
    """
    types = config.instance_types
    if len(set(types.values())) < 2 or _GROUPS in config.hyperparameters:
        return None
    leader = min(types)
    if not is_known(types[leader]):
        raise JobError(
            f"The hosts differ in type, and the devices of {leader} ({types[leader]}) are not in "
            "trainlaunch's instance table. Set process_count_per_node in MPI()."
        )
    return usual_ranks(types[leader])


def _distribution(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Translate `distributed.json` to the platform's hyperparameters and our settings.

    The file does not name its class, but Torchrun and MPI each have a field that the other lacks.
    """
    given = read_object(path) if path.exists() else {}
    settings = {"processes_per_host": given.get("process_count_per_node")}
    if "mpi_additional_options" in given:
        options = shlex.join(_listed_words(given, "mpi_additional_options", path.parent))
        return {"mpi_enabled": True, "mpi_custom_mpi_options": options}, settings
    if "smp" in given:
        return {"torch_distributed_enabled": True}, settings
    if given:
        raise JobError(
            f"{path} is from a DistributedConfig that trainlaunch does not know. Use Torchrun or "
            "MPI, or leave `distributed` out and set sagemaker_trainlaunch_runner."
        )
    return {}, settings


def _listed_words(given: Mapping[str, Any], field: str, folder: Path) -> list[str]:
    words = given.get(field) or []
    if not isinstance(words, list):
        raise JobError(f"The SDK's files in {folder} give {field} as {words!r}. Make it a list.")
    return [str(word) for word in words]


def _driver_variables(
    job: Job, config: Config, source: Mapping[str, Any], hyperparameters: Mapping[str, Any]
) -> dict[str, str]:
    paths, hosts = job.paths, sorted(job.hosts)
    channels = {name: str(paths.channels / name) for name in config.channels}
    values: dict[str, Any] = {
        "MODEL_DIR": str(paths.model),
        "INPUT_DIR": str(paths.input),
        "INPUT_DATA_DIR": str(paths.channels),
        "INPUT_CONFIG_DIR": str(paths.config),
        "OUTPUT_DIR": str(paths.output),
        "OUTPUT_FAILURE": str(paths.failure),
        "OUTPUT_DATA_DIR": str(paths.output_data),
        "LOG_LEVEL": job.environ.get("SM_LOG_LEVEL", 20),
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": 7777,
        "SOURCE_DIR": str(paths.channels / CODE),
        "ENTRY_SCRIPT": source.get("entry_script", ""),
        "CHANNELS": list(channels),
        **{f"CHANNEL_{name.upper()}": path for name, path in channels.items()},
        "HPS": hyperparameters,
        **{f"HP_{k.replace('-', '_').upper()}": v for k, v in hyperparameters.items()},
        "CURRENT_HOST": job.host,
        "CURRENT_INSTANCE_TYPE": job.instance_type,
        "HOSTS": hosts,
        "NETWORK_INTERFACE_NAME": config.resources.get("network_interface_name", job.interface),
        "HOST_COUNT": len(hosts),
        "CURRENT_HOST_RANK": hosts.index(job.host),
        **{name: int(job.variables[f"SM_{name}"]) for name in _REPEATED if name.startswith("NUM")},
        "RESOURCE_CONFIG": config.resources,
        "INPUT_DATA_CONFIG": config.channels,
    }
    drivers = paths.channels / DRIVERS
    if (drivers / DISTRIBUTED).exists() and (distributed := read_object(drivers / DISTRIBUTED)):
        values["DISTRIBUTED_DRIVER_DIR"] = str(drivers / "distributed_drivers")
        values["DISTRIBUTED_CONFIG"] = distributed
    values["TRAINING_ENV"] = {
        "channel_input_dirs": channels,
        "hyperparameters": hyperparameters,
        "job_name": job.name,
        **{name.lower(): values[name] for name in _REPEATED},
    }
    return {f"SM_{name}": _spell(value) for name, value in values.items() if "=" not in name}


def _spell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
