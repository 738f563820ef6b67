"""Implements `attach` for the `ModelTrainer` of SDK v3."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from trainlaunch.job import attached
from trainlaunch.sdk import hooks
from trainlaunch.sdk.images import RECIPE
from trainlaunch.sdk.request import (
    ENTRYPOINT,
    Request,
    as_hyperparameters,
    changes,
    check,
    for_tuning,
    our_channel,
    our_metrics,
    tuned_settings,
)
from trainlaunch.sdk.sending import Place, bundle, local_folder, upload

CLASS = "sagemaker.train.model_trainer.ModelTrainer"
_DRIVERS = ("torchrun_driver.py", "mpi_driver.py")


def attach(trainer: Any, settings: Mapping[str, object], location: str | None) -> None:
    trainers, tuners = (import_module(f"sagemaker.train.{n}") for n in ("model_trainer", "tuner"))
    if any(getattr(trainer, f"_is_{kind}_recipe", False) for kind in ("nova", "llmft")):
        raise ValueError(RECIPE)
    added = as_hyperparameters(settings)
    hyperparameters = {**(trainer.hyperparameters or {}), **added}
    _checked_request(trainer, hyperparameters, trainer.input_data_config, None)
    bundle()
    hooks.amend(trainers.ModelTrainer, "_create_training_job_args", _amend_job)
    hooks.amend(tuners.HyperparameterTuner, "_build_training_job_definition", _amend_tuning)
    hooks.amend(tuners.HyperparameterTuner, "_prepare_static_hyperparameters", _check_ranges)
    hooks.keep_settings_static(tuners.HyperparameterTuner)
    trainer.hyperparameters = hyperparameters
    # pydantic allows no new attributes, except among the private ones, which copies also get.
    earlier = _attachment(trainer) or hooks.Attachment()
    trainer.__pydantic_private__[hooks.MARK] = earlier.with_more(location, added)


def _amend_job(arguments: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if not _attachment(trainer := given["self"]):
        return arguments
    # For a pipeline or a queue, the SDK builds the request in the API's spelling.
    if "AlgorithmSpecification" in arguments:
        metrics = arguments["AlgorithmSpecification"].get("MetricDefinitions")
        channels = arguments.get("InputDataConfig")
        _checked_request(trainer, arguments.get("HyperParameters"), channels, metrics)
        return arguments | changes(arguments, _upload(trainer))
    algorithm, channels = arguments["algorithm_specification"], arguments["input_data_config"] or []
    metrics = algorithm.metric_definitions or []
    request = _checked_request(trainer, arguments["hyper_parameters"], channels, metrics)
    if trainer.training_mode.name == "LOCAL_CONTAINER":
        folder = local_folder(trainer.local_container_root)
        channel = trainer.create_input_data_channel(attached.CHANNEL, folder)
    else:
        channel = _shape("Channel", our_channel(request, _upload(trainer)))
    algorithm.container_entrypoint, algorithm.container_arguments = map(list, ENTRYPOINT.values())
    algorithm.metric_definitions = [*metrics, *_metrics(request, tuned=False)]
    # Our channel comes first, since local mode goes by the last one.
    return arguments | {"input_data_config": [channel, *channels]}


def _amend_tuning(definition: Any, given: Mapping[str, Any]) -> Any:
    if not _attachment(trainer := given["self"].model_trainer):
        return definition
    algorithm, channels = definition.algorithm_specification, definition.input_data_config or []
    metrics = algorithm.metric_definitions or []
    request = _checked_request(trainer, definition.static_hyper_parameters, channels, metrics)
    as_sent = {**request, "HyperParameters": definition.static_hyper_parameters}
    static, definition.environment = for_tuning(as_sent, _attachment(trainer).settings)
    definition.static_hyper_parameters = static
    channel = _shape("Channel", our_channel(request, _upload(trainer, tuned=True)))
    definition.input_data_config = [*channels, channel]
    algorithm.metric_definitions = [*metrics, *_metrics(request, tuned=True)]
    return definition


def _check_ranges(static: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if _attachment(trainer := given["model_trainer"]):
        for tuned in tuned_settings(given["hyperparameter_ranges"]):
            _checked_request(trainer, static | tuned, None, None)
    return static


def _attachment(trainer: object) -> Any:
    return getattr(trainer, "__pydantic_private__", {}).get(hooks.MARK)


def _checked_request(trainer: Any, hyperparameters: Any, channels: Any, metrics: Any) -> Request:
    """Translate the trainer's job to the API's spelling, and refuse it if we cannot run it."""
    command = trainer.source_code and trainer.source_code.command
    distributed = None if command else trainer.distributed
    if re.match(r"\s*(exec\s+)?trainlaunch\s+train\b", str(command)):
        raise ValueError("attach starts trainlaunch itself. Take `command` out of SourceCode.")
    if distributed and distributed.driver_script not in _DRIVERS:
        raise ValueError(
            f"trainlaunch takes the place of the SDK's drivers, and does not know that of "
            f"{type(distributed).__name__}. Use Torchrun or MPI, or start your launcher with "
            "`command` in SourceCode."
        )
    encode = import_module("sagemaker.train.utils").safe_serialize
    resources = trainer.compute._to_resource_config()
    request = {
        "AlgorithmSpecification": {
            "TrainingImage": trainer.training_image,
            "AlgorithmName": trainer.algorithm_name,
            "MetricDefinitions": _plain(metrics or []),
        },
        "HyperParameters": {name: encode(value) for name, value in (hyperparameters or {}).items()},
        "RoleArn": trainer.role,
        "HasScript": trainer.source_code,
        "Environment": trainer.environment,
        "InputDataConfig": [_as_channel(channel) for channel in _plain(channels or [])],
        "ResourceConfig": _plain(resources),
    }
    check(request, getattr(distributed, "process_count_per_node", None))
    return request


def _as_channel(channel: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a source that is only a path, as that of an `InputData` may be."""
    source = channel.get("DataSource")
    return {**channel, "DataSource": source if isinstance(source, dict) else {}}


def _upload(trainer: Any, *, tuned: bool = False) -> str:
    session = trainer.sagemaker_session
    if not (place := Place.of(_attachment(trainer).bundle_location)):
        # The bundle goes where the SDK puts the code. Newer SDKs choose a bucket that the job's
        # role can use.
        resolve = getattr(trainer, "_resolve_staging_bucket", None)
        bucket, prefix = resolve() if resolve else (session.default_bucket(), None)
        place = Place(bucket, "/".join(filter(None, (prefix, session.default_bucket_prefix))))
    output = (
        getattr(trainer.output_data_config, it, None) for it in ("s3_output_path", "kms_key_id")
    )
    s3 = session.boto_session.client("s3")
    return upload(s3, place, place.key_for(*output), session.boto_region_name, tuned=tuned)


def _metrics(request: Request, *, tuned: bool) -> list[Any]:
    return [_shape("MetricDefinition", metric) for metric in our_metrics(request, tuned=tuned)]


def _plain(shapes: object) -> Any:
    """Translate the SDK's objects to the API's spelling."""
    return import_module("sagemaker.core.utils.utils").serialize(shapes)


def _shape(name: str, fields: Mapping[str, Any]) -> Any:
    """Build the SDK's object of the class `name` from fields in the API's spelling."""
    spell = import_module("sagemaker.core.utils.utils").pascal_to_snake

    def respelled(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {spell(k): respelled(v) if isinstance(v, dict) else v for k, v in fields.items()}

    return getattr(import_module("sagemaker.core.shapes"), name)(**respelled(fields))
