"""Holds a job as the command line gives it, and makes the config that SageMaker would write."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.config import Config, decode_hyperparameters
from trainlaunch.job.runner_table import DEFAULT_RUNNER, RUNNERS, SWITCHES, Runner
from trainlaunch.job.settings import Settings, read_settings


@dataclass(frozen=True)
class Description:
    code: Path
    host_count: int
    hyperparameters: Mapping[str, str]
    channels: Mapping[str, Path]
    # The environment variables that were given with --env.
    variables: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.channels:
            if not re.fullmatch(r"(?!\.+$)[A-Za-z0-9._-]{1,64}", name):
                raise JobError(
                    f"SageMaker allows no channel named {name!r}. Use up to 64 letters, digits, "
                    "dots, dashes and underscores."
                )

    @property
    def hosts(self) -> list[str]:
        return [f"algo-{number}" for number in range(1, self.host_count + 1)]

    @property
    def program(self) -> str | None:
        return decode_hyperparameters(self.hyperparameters).get("sagemaker_program")

    def settings(self, environ: Mapping[str, str]) -> Settings:
        return read_settings(decode_hyperparameters(self.hyperparameters), self.environ(environ))

    def environ(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {**inherited, **self.variables}

    def with_defaults(self, **hyperparameters: object) -> "Description":
        defaults = {name: json.dumps(value) for name, value in hyperparameters.items()}
        return replace(self, hyperparameters={**defaults, **self.hyperparameters})

    def runner(self, environ: Mapping[str, str]) -> Runner:
        decoded = decode_hyperparameters(self.hyperparameters)
        switched = [name for key, name in SWITCHES if decoded.get(f"sagemaker_{key}")]
        return RUNNERS.get(self.settings(environ).runner or "".join(switched[:1]), DEFAULT_RUNNER)

    def distributed(self, environ: Mapping[str, str], devices: int = 0) -> "Description":
        """Turn torchrun on when there are several ranks and nothing else chooses a runner."""
        settings = self.settings(environ)
        ranks = self.host_count * (settings.processes_per_host or devices or 1)
        switched = any(f"sagemaker_{key}" in self.hyperparameters for key, _ in SWITCHES)
        if ranks == 1 or switched or settings.runner:
            return self
        return self.with_defaults(sagemaker_torch_distributed_enabled=True)

    def config(self, host: str, instance_type: str, interface: str) -> Config:
        resources = {
            "current_host": host,
            "hosts": self.hosts,
            "current_instance_type": instance_type,
            "network_interface_name": interface,
        }
        channels = {name: {"TrainingInputMode": "File"} for name in self.channels}
        return Config(self.hyperparameters, resources, channels)
