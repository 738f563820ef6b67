"""`attach` makes a job of SageMaker's SDKs, or of boto3, run under trainlaunch.

This runs on the user's own machine. It must not import torch, an SDK, or anything of Linux.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from trainlaunch.job.attached import CHANNEL
from trainlaunch.sdk import estimator, model_trainer
from trainlaunch.sdk.images import region_of
from trainlaunch.sdk.request import (
    Request,
    as_hyperparameters,
    changes,
    check,
    specification,
    users_channels,
)
from trainlaunch.sdk.sending import Place, upload

__all__ = ["attach"]

AnyJob = TypeVar("AnyJob")


def attach(job: AnyJob, /, *, bundle_location: str | None = None, **settings: Any) -> AnyJob:
    """Change `job` to run under trainlaunch, on the image that it has, and return it.

    `job` is an estimator of SDK v2, a `ModelTrainer` of v3, or the arguments of boto3's
    `create_training_job` as a dict. `settings` are trainlaunch's, such as `max_restarts=2`.
    `bundle_location` is an `s3://` prefix for trainlaunch's own file, in place of the job's bucket.

    A bad setting, or a job that trainlaunch cannot run, is a `ValueError` and changes nothing.
    """
    if bundle_location is not None and not Place.of(bundle_location):
        raise ValueError(
            f"bundle_location is {bundle_location!r}. Write it like s3://bucket/prefix."
        )
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(job).__mro__}
    if isinstance(job, dict):
        _attach_to_request(job, settings, bundle_location)
    elif estimator.CLASS in classes:
        estimator.attach(job, settings, bundle_location)
    elif model_trainer.CLASS in classes:
        model_trainer.attach(job, settings, bundle_location)
    elif hasattr(job, "job_settings"):
        raise ValueError(
            "@remote and RemoteExecutor are not supported: the SDK runs such a function with an "
            "entrypoint of its own. Put it in a script, and attach to an estimator or a "
            "ModelTrainer."
        )
    else:
        raise TypeError(
            "attach takes an estimator of SDK v2, a ModelTrainer of SDK v3 or the dict of a "
            f"create_training_job request, not a {type(job).__module__}.{type(job).__name__}. For "
            "a tuner or a pipeline step, attach to the estimator or ModelTrainer in it."
        )
    return job


def _attach_to_request(
    request: dict[str, Any], settings: Mapping[str, object], location: str | None
) -> None:
    """Attach to the arguments of boto3's `create_training_job`."""
    import boto3

    if not specification(request):
        raise ValueError(
            "The dict has no AlgorithmSpecification. Give attach all the arguments of "
            "create_training_job."
        )
    hyperparameters = {**request.get("HyperParameters", {}), **as_hyperparameters(settings)}
    check({**request, "HyperParameters": hyperparameters})
    output = request.get("OutputDataConfig") or {}
    own = Place.of(output.get("S3OutputPath"))
    # A role is often allowed only the job's own prefix.
    if not (place := Place.of(location or _earlier_location(request)) or own):
        raise ValueError(
            "The request names no bucket. Set S3OutputPath in OutputDataConfig to an s3:// prefix."
        )
    kms_key = place.key_for(output.get("S3OutputPath"), output.get("KmsKeyId"))
    region = region_of(specification(request).get("TrainingImage"))
    request |= changes(request, upload(boto3.client("s3"), place, kms_key, region))
    if hyperparameters:
        request["HyperParameters"] = hyperparameters


def _earlier_location(request: Request) -> str | None:
    """Return where an earlier `attach` to this request put the bundle."""
    for channel in request.get("InputDataConfig") or ():
        if channel not in users_channels(request):
            uri = channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "")
            return str(uri).rpartition(f"/{CHANNEL}/")[0]
    return None
