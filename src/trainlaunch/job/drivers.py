"""Gives a script what ModelTrainer's drivers would, where `attach` has put us in their place."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainlaunch.job.arguments import script_arguments
from trainlaunch.job.config import Config
from trainlaunch.job.documents import decode_value, read_object
from trainlaunch.job.job import Job
from trainlaunch.job.model_trainer import CODE, DISTRIBUTED, DRIVERS, SOURCE, listed_words
from trainlaunch.job.settings import HYPERPARAMETER_PREFIX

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


def as_under_drivers(job: Job, config: Config) -> Job:
    """`config` is the job's own, without what `with_model_trainer` adds."""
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
        arguments = tuple(listed_words(source, "args", job.paths.channels / DRIVERS))
        if "SM_PYTHON_CMD" in command or "SM_PIP_CMD" in command:  # The SDK's shell has these.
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
        variables=_variables(job, config, source, given),
        replaces_drivers=True,
    )


def _variables(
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
