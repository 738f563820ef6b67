"""Amends what the SDKs' own request builders return.

Neither SDK has a public way to add a channel that `fit`, tuners and pipelines all heed. And users
change an object after `attach`, so only the finished request tells what it needs.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from trainlaunch.job.settings import HYPERPARAMETER_PREFIX

# The attribute of an attached object. The SDK treats all others as it always has.
MARK = "_trainlaunch"


@dataclass(frozen=True)
class Attachment:
    bundle_location: str | None


def amend(owner: type, name: str, change: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Have the method return `change(its result, its arguments by name)`."""
    method = inspect.getattr_static(owner, name, None)
    if method is None:
        raise ValueError(
            f"attach does not know this version of the SageMaker SDK: its {owner.__name__} has no "
            f"{name}. It needs sagemaker 2.200 or later, or sagemaker-train 1.3 or later."
        )
    function = getattr(method, "__func__", method)
    if hasattr(function, MARK):
        return

    @wraps(function)
    def amended(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(function).bind(*arguments, **options).arguments
        return change(function(*arguments, **options), given)

    setattr(amended, MARK, True)
    setattr(owner, name, amended if method is function else type(method)(amended))


def keep_settings_static(tuner: type) -> None:
    """Autotune takes every hyperparameter for one to tune, unless it is told otherwise."""

    def change(result: Any, _: object) -> Any:
        static, tuned = result
        for name in [name for name in tuned or () if name.startswith(HYPERPARAMETER_PREFIX)]:
            static[name] = tuned.pop(name)
        return result

    if hasattr(tuner, "_prepare_auto_parameters"):
        amend(tuner, "_prepare_auto_parameters", change)
