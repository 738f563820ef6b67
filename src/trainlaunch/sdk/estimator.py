"""Implements `attach` for the estimators of SDK v2."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from trainlaunch.job.documents import decode_value
from trainlaunch.sdk import hooks
from trainlaunch.sdk.images import RECIPE
from trainlaunch.sdk.request import (
    ENTRYPOINT,
    Request,
    as_hyperparameters,
    check,
    for_tuning,
    our_channel,
    our_metrics,
    tuned_settings,
    users_channels,
)
from trainlaunch.sdk.sending import Place, bundle, local_folder, upload

CLASS = "sagemaker.estimator.EstimatorBase"
# The images of these frameworks start scripts in ways of their own.
_OTHER_FRAMEWORKS = ("chainer", "mxnet", "sklearn", "tensorflow", "xgboost")


def attach(estimator: Any, settings: Mapping[str, object], location: str | None) -> None:
    estimators, tuners = import_module("sagemaker.estimator"), import_module("sagemaker.tuner")
    framework = getattr(estimator, "_framework_name", None)
    if getattr(estimator, "tensorflow_version", None):
        framework = "tensorflow"
    if framework in _OTHER_FRAMEWORKS or not hasattr(estimator, "_hyperparameters"):
        raise ValueError(
            f"trainlaunch runs PyTorch scripts, and cannot stand in for the image of this "
            f"{type(estimator).__name__}. Use a PyTorch, HuggingFace or plain Estimator."
        )
    if any(getattr(estimator, f"is_{kind}_recipe", False) for kind in ("nova_or_eval", "llmft")):
        raise ValueError(RECIPE)
    if not hasattr(estimator, "container_entry_point"):
        raise ValueError("This SDK cannot set an entrypoint. Install sagemaker 2.200 or later.")
    added = as_hyperparameters(settings)
    hyperparameters = {**estimator.hyperparameters(), **added}
    check(_request(estimator, {"hyperparameters": hyperparameters}))
    bundle()
    hooks.amend(estimators._TrainingJob, "_get_train_args", _amend_job)
    hooks.amend(tuners._TuningJob, "_prepare_training_config", _amend_tuning)
    hooks.amend(tuners.HyperparameterTuner, "_prepare_static_hyperparameters", _check_ranges)
    hooks.keep_settings_static(tuners.HyperparameterTuner)
    # A Framework encodes each value as JSON itself.
    if isinstance(estimator, estimators.Framework):
        added = {name: decode_value(name, value) for name, value in added.items()}
    estimator._hyperparameters = {**estimator._hyperparameters, **added}
    earlier = getattr(estimator, hooks.MARK, hooks.Attachment())
    setattr(estimator, hooks.MARK, earlier.with_more(location, added))


def _amend_job(arguments: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(estimator := given["estimator"], hooks.MARK):
        return arguments
    return _amended(estimator, arguments, tuned=False) | {
        "container_entry_point": list(ENTRYPOINT["ContainerEntrypoint"]),
        "container_arguments": list(ENTRYPOINT["ContainerArguments"]),
    }


def _amend_tuning(arguments: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(estimator := given["estimator"], hooks.MARK):
        return arguments
    settings = getattr(estimator, hooks.MARK).settings
    static, environment = for_tuning(_request(estimator, arguments), settings)
    changed = {"static_hyperparameters": static, "environment": environment}
    return _amended(estimator, arguments, tuned=True) | changed


def _check_ranges(static: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if hasattr(estimator := given["estimator"], hooks.MARK):
        for tuned in tuned_settings(given["hyperparameter_ranges"]):
            check(_request(estimator, {"hyperparameters": static | tuned}))
    return static


def _amended(estimator: Any, arguments: dict[str, Any], *, tuned: bool) -> dict[str, Any]:
    request = _request(estimator, arguments)
    check(request)
    session = estimator.sagemaker_session
    if session.local_mode:
        root = (session.config or {}).get("local", {}).get("container_root")
        source = {"FileDataDistributionType": "FullyReplicated"}
        source["FileUri"] = f"file://{local_folder(root)}"
        channel = our_channel(request, "") | {"DataSource": {"FileDataSource": source}}
    else:
        place, s3 = _place(estimator), session.boto_session.client("s3")
        kms_key = place.key_for(estimator.output_path, estimator.output_kms_key)
        uri = upload(s3, place, kms_key, session.boto_region_name, tuned=tuned)
        channel = our_channel(request, uri)
    return arguments | {
        "input_config": [*users_channels(request), channel],
        "metric_definitions": [
            *(arguments["metric_definitions"] or ()),
            *our_metrics(request, tuned=tuned),
        ],
    }


def _place(estimator: Any) -> Place:
    """Choose where the bundle goes. By default it is beside the code, which the job can read."""
    chosen = getattr(estimator, hooks.MARK).bundle_location or estimator.code_location
    if place := Place.of(chosen):
        return place
    output, session = Place.of(estimator.output_path), estimator.sagemaker_session
    if output and not getattr(estimator, "_is_output_path_set_from_default_bucket_and_prefix", 0):
        return Place(output.bucket)
    return Place(session.default_bucket(), getattr(session, "default_bucket_prefix", None) or "")


def _image(estimator: Any) -> object:
    with suppress(Exception):  # The SDK will say what is wrong when the job is sent.
        return estimator.training_image_uri()
    return None


def _request(estimator: Any, arguments: Mapping[str, Any]) -> Request:
    """Translate to the API's spelling. `arguments` are the SDK's for a job, as far as known yet."""
    groups = [group._to_request_dict() for group in estimator.instance_groups or ()]
    resources = {
        "InstanceType": estimator.instance_type,
        "InstanceCount": estimator.instance_count,
        "InstanceGroups": groups,
    }
    return {
        "AlgorithmSpecification": {
            "TrainingImage": arguments.get("image_uri") or _image(estimator),
            "AlgorithmName": getattr(estimator, "algorithm_arn", None),
            "ContainerEntrypoint": estimator.container_entry_point,
            "ContainerArguments": estimator.container_arguments,
            "MetricDefinitions": arguments.get("metric_definitions"),
        },
        "HyperParameters": arguments.get(
            "hyperparameters", arguments.get("static_hyperparameters")
        ),
        "RoleArn": arguments.get("role") or estimator.role,
        "HasScript": estimator.entry_point,
        "Environment": estimator.environment,
        "InputDataConfig": arguments.get("input_config"),
        "ResourceConfig": arguments.get("hpo_resource_config", resources),
    }
