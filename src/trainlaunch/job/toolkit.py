"""The adapter to sagemaker-training, "the toolkit", which defines what a script is given.

The toolkit's `environment` module makes folders as it is imported, probes devices, and reads and
changes `os.environ`. This file keeps those effects from the rest of the program.
"""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from trainlaunch.job.paths import Paths

_READS = ("SAGEMAKER_PROGRAM", "SAGEMAKER_TRAINING_MODULE", "TRAINING_JOB_NAME")
_WRITES = ("SAGEMAKER_JOB_NAME", "CURRENT_HOST", "SAGEMAKER_REGION")


@dataclass(frozen=True)
class Contract:
    """What the toolkit would give the script, and how it would distribute the job."""

    variables: Mapping[str, str]
    arguments: tuple[str, ...]
    hyperparameters: Mapping[str, Any]
    program: str | None
    # These are in rank order. The current host is among them, unless another group is distributed.
    distribution_hosts: tuple[str, ...]
    in_distribution: bool
    master: str


class _Given(dict[str, Any]):
    """A dict that is never false. Given an empty one, the toolkit would read the file itself."""

    def __bool__(self) -> bool:
        return True


def read_contract(
    paths: Paths,
    hyperparameters: Mapping[str, Any],
    resources: Mapping[str, Any],
    channels: Mapping[str, Any],
    environ: Mapping[str, str],
    *,
    gpus: int,
    neuron_cores: int,
    distribute: bool,
    spans_groups: bool,
) -> Contract:
    """Ask the toolkit what it would give the script.

    `distribute` acts as one of the SDK's distribution switches would. `Config` explains
    `spans_groups`.
    """
    toolkit = environment_module(paths)
    path = environ.get("PATH")
    session = SimpleNamespace(
        region_name=hyperparameters.get("sagemaker_region") or _default_region(environ)
    )
    vars(toolkit).update(
        boto3=SimpleNamespace(session=SimpleNamespace(Session=lambda: session)),
        num_gpus=lambda: gpus,
        num_neurons=lambda *_: neuron_cores,
        # The toolkit would run `which`, and small images lack that program.
        validate_smddprun=lambda: bool(shutil.which("smddprun", path=path)),
        validate_smddpmprun=lambda: bool(shutil.which("smddpmprun", path=path)),
    )

    class Environment(toolkit.Environment):  # type: ignore[misc, name-defined]
        def get_distribution_instance_groups_from_resource_config(self) -> Any:
            switched = super().get_distribution_instance_groups_from_resource_config()
            own = [self.current_instance_group] if distribute else switched
            return (self.get_instance_groups() or own) if own and spans_groups else own

        def get_distribution_hosts(self) -> Any:
            hosts = super().get_distribution_hosts()
            return sorted(hosts) if spans_groups else hosts

    given = {key: value for key, value in resources.items() if value or key == "topology"}
    visible: dict[str, str | None] = {name: environ.get(name) or None for name in _READS}
    with _variables(visible | dict.fromkeys((*_WRITES, "SAGEMAKER_CONTAINER_LOG_LEVEL"))):
        env = Environment(_Given(given), _Given(channels), _Given(hyperparameters))
        written = {name: os.environ[name] for name in _WRITES}
    variables = written | env.to_env_vars()
    return Contract(
        # A name with "=" cannot be a variable. The script still has it in SM_HPS and its argv.
        variables={name: value for name, value in variables.items() if "=" not in name},
        arguments=tuple(env.to_cmd_args()),
        hyperparameters=env.hyperparameters,
        program=env.user_entry_point,
        distribution_hosts=tuple(env.distribution_hosts),
        in_distribution=env.current_instance_group in env.distribution_instance_groups,
        master=env.master_hostname,
    )


def environment_module(paths: Paths) -> ModuleType:
    """Import the toolkit's `environment`, keep it from making folders, and point it at `paths`."""
    # `plan` must leave no trace, and a read-only disk must not fail the import.
    makedirs, os.makedirs = os.makedirs, lambda *_, **__: None
    # The toolkit uses boto3 only for the default region, and importing boto3 would double our
    # start-up time.
    stand_in = ModuleType("boto3")
    sys.modules.setdefault("boto3", stand_in)
    try:
        with _variables({"SAGEMAKER_BASE_DIR": str(paths.base)}):
            from sagemaker_training import environment
    finally:
        os.makedirs = makedirs
        if sys.modules["boto3"] is stand_in:
            del sys.modules["boto3"]
    folders = {
        "code_dir": paths.code,
        "model_dir": paths.model,
        "input_dir": paths.input,
        "_input_data_dir": paths.channels,
        "input_config_dir": paths.config,
        "output_dir": paths.output,
        "output_data_dir": paths.output_data,
        "output_intermediate_dir": paths.intermediate,
    }
    vars(environment).update({name: str(folder) for name, folder in folders.items()})
    module: ModuleType = environment
    return module


def main() -> None:
    """Run the toolkit's sync of `output/intermediate` to S3, in a process of its own."""
    base, destination, region, end_mark = sys.argv[1:]
    environment_module(Paths(Path(base)))
    import multiprocessing

    from sagemaker_training import intermediate_output

    # The sync would end at a failure file, which a script may write in an attempt that is not the
    # last. Make it end at our own file.
    intermediate_output.success_file_path = intermediate_output.failure_file_path = end_mark
    multiprocessing.set_start_method("fork")
    endpoint = os.environ.get("S3_ENDPOINT_URL")
    with open(os.devnull, "wb") as nowhere:
        # Stdout closes once the folder is being watched, which tells the supervisor to go on.
        ready = os.dup(1)
        os.dup2(nowhere.fileno(), 1)
    os.register_at_fork(after_in_child=lambda: os.close(ready))
    watcher = intermediate_output.start_sync(destination, region or None, endpoint)
    os.close(ready)
    if watcher:
        watcher.join()


def _default_region(environ: Mapping[str, str]) -> str | None:
    files = environ.get("AWS_CONFIG_FILE") or os.path.expanduser("~/.aws/config")
    if "AWS_DEFAULT_REGION" in environ or not os.path.exists(files):
        return environ.get("AWS_DEFAULT_REGION")
    import boto3
    from botocore.exceptions import BotoCoreError

    with suppress(BotoCoreError):
        return cast("str | None", boto3.session.Session().region_name)
    return None


@contextmanager
def _variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)
