"""The one exception for failures that a user can mend."""

import sys

# This maps the module of each of our dependencies to its name at pip.
_PROJECTS = {
    **{name: name for name in ("boto3", "jinja2", "psutil", "retrying", "tomli", "torch", "tqdm")},
    "backports": "backports.tarfile",
    "botocore": "boto3",
    "sagemaker_training": "sagemaker-training",
    "yaml": "pyyaml",
}


class JobError(Exception):
    """Says what happened, where, and what to do. It is shown without a traceback."""


def lacking(error: BaseException) -> JobError | None:
    """If the error is that one of our dependencies is not installed, say how to get it."""
    module = error.name if isinstance(error, ModuleNotFoundError) else None
    if not (project := _PROJECTS.get((module or "").partition(".")[0])):
        return None
    compiler = " (that takes gcc)" * (project == "sagemaker-training")
    return JobError(
        f"This needs the package {project}, which is not installed. To get it{compiler}: "
        f"{sys.executable} -m pip install {project}"
    )
