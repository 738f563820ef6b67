"""`attach` for the arguments of boto3's `create_training_job`."""

from collections.abc import Mapping
from typing import Any

from trainlaunch.job.attached import CHANNEL
from trainlaunch.sdk.checks import as_hyperparameters, check
from trainlaunch.sdk.request import (
    ENTRYPOINT,
    Request,
    our_channel,
    our_metrics,
    specification,
    users_channels,
)
from trainlaunch.sdk.sending import Place, upload


def attach(request: dict[str, Any], settings: Mapping[str, object], location: str | None) -> None:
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
    if not (place := Place.of(location or _earlier(request)) or (own and Place(own.bucket))):
        raise ValueError(
            "The request names no bucket. Set S3OutputPath in OutputDataConfig to an s3:// prefix."
        )
    kms_key = output.get("KmsKeyId") if own and own.bucket == place.bucket else None
    request |= changes(request, upload(boto3.client("s3"), place, kms_key))
    if hyperparameters:
        request["HyperParameters"] = hyperparameters


def _earlier(request: Request) -> str | None:
    """The location of a bundle that has been attached before."""
    for channel in request.get("InputDataConfig") or ():
        if channel not in users_channels(request):
            uri = channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "")
            return str(uri).rpartition(f"/{CHANNEL}/")[0]
    return None


def changes(request: Request, uri: str) -> dict[str, Any]:
    """All in new objects, as requests often share their parts."""
    algorithm = specification(request)
    return {
        "AlgorithmSpecification": {
            **algorithm,
            **{name: list(words) for name, words in ENTRYPOINT.items()},
            "MetricDefinitions": [*algorithm.get("MetricDefinitions", ()), *our_metrics(request)],
        },
        "InputDataConfig": [*users_channels(request), our_channel(request, uri)],
    }
