"""Finds, among a training framework's frames, the function that says what it was doing."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainlaunch.diagnose.tracebacks import Frame

_FRAMEWORK = re.compile(
    r"-packages/(?:lightning|lightning_fabric|pytorch_lightning"
    r"|transformers|trl|accelerate|deepspeed)(/.+)"
)
_PLUMBING_FILE = re.compile(
    r"/(utils|utilities|comm|launchers?|commands|precision|profilers)/|/(call|launchers)\.py"
)
# What only passes a call on, and the collectives, which a reason names by itself.
_PLUMBING_FUNCTION = re.compile(
    r"^<|^__(?!init__|iter__|next__)|^_?(inner|closure|call_event)$"
    r"|wrap|decorat|backward|barrier|broadcast|reduce|gather|wait_for_everyone"
)
_CALLBACK_FILE = re.compile(r"callback|/integrations/")


def telling_function(frames: Sequence["Frame"]) -> str:
    """Name a callback's hook, else the innermost function that is not plumbing, else nothing."""
    telling = [frame for frame in frames if _tells(frame)]
    if not telling:
        return ""
    hooks = [f for f in telling if f.function.startswith("on_") and _CALLBACK_FILE.search(f.file)]
    frame = (hooks or telling)[-1]
    if "." in frame.qualified and "<" not in frame.qualified:
        return frame.qualified
    # The flight recorder and faulthandler know no classes, and the module says nearly as much.
    file = PurePath(frame.file)
    return f"{file.parent.name if file.stem == '__init__' else file.stem}.{frame.function}"


def _tells(frame: "Frame") -> bool:
    inside = _FRAMEWORK.search(frame.file)
    if not (inside and frame.function):
        return False
    return not (_PLUMBING_FILE.search(inside[1]) or _PLUMBING_FUNCTION.search(frame.function))
