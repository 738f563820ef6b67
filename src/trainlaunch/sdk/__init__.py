"""`attach` makes a job of SageMaker's SDKs, or of boto3, run under trainlaunch.

This runs on the user's own machine. It must not import torch, an SDK, or anything of Linux.
"""

from typing import Any, TypeVar

from trainlaunch.sdk import api, estimator, model_trainer
from trainlaunch.sdk.sending import check_location

__all__ = ["attach"]

AnyJob = TypeVar("AnyJob")


def attach(job: AnyJob, /, *, bundle_location: str | None = None, **settings: Any) -> AnyJob:
    """Change `job` to run under trainlaunch, on the image that it has, and return it.

    `job` is an estimator of SDK v2, a `ModelTrainer` of v3, or the arguments of boto3's
    `create_training_job` as a dict. `settings` are trainlaunch's, such as `max_restarts=2`.
    `bundle_location` is an `s3://` prefix for trainlaunch's own file, in place of the job's bucket.

    A bad setting, or a job that trainlaunch cannot run, is a `ValueError` and changes nothing.
    """
    check_location(bundle_location)
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(job).__mro__}
    if isinstance(job, dict):
        api.attach(job, settings, bundle_location)
    elif estimator.CLASS in classes:
        estimator.attach(job, settings, bundle_location)
    elif model_trainer.CLASS in classes:
        model_trainer.attach(job, settings, bundle_location)
    else:
        raise TypeError(
            "attach takes an estimator of SDK v2, a ModelTrainer of SDK v3 or the dict of a "
            f"create_training_job request, not a {type(job).__module__}.{type(job).__name__}. For "
            "a tuner or a pipeline step, attach to the estimator or ModelTrainer in it."
        )
    return job
