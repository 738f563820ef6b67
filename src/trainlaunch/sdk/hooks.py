"""Wraps the SDKs' own request builders, to amend what they return.

Neither SDK has a public way to add a channel that `fit`, tuners and pipelines all heed. Users may
also change an object after `attach`, so only the finished request shows what the job needs.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from trainlaunch.job.settings import HYPERPARAMETER_PREFIX

# An attached object has its `Attachment` in this attribute. The wrappers leave other objects alone.
MARK = "_trainlaunch"


@dataclass(frozen=True)
class Attachment:
    """What `attach` remembers about an estimator or a ModelTrainer."""

    bundle_location: str | None = None
    # These are the names of the hyperparameters that it has added.
    settings: frozenset[str] = frozenset()

    def with_more(self, bundle_location: str | None, settings: Iterable[str]) -> "Attachment":
        return Attachment(bundle_location or self.bundle_location, self.settings.union(settings))


def amend(owner: type, name: str, change: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Wrap the method, once, so that it returns `change(result, arguments by name)`."""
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
    """Keep our settings out of autotune, which would otherwise tune every hyperparameter."""

    def change(result: Any, _: object) -> Any:
        static, tuned = result
        for name in [name for name in tuned or () if name.startswith(HYPERPARAMETER_PREFIX)]:
            static[name] = tuned.pop(name)
        return result

    if hasattr(tuner, "_prepare_auto_parameters"):
        amend(tuner, "_prepare_auto_parameters", change)
