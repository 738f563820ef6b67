"""Tells apart the two products that are named torch-neuronx, without importing either."""

import re
from typing import Literal

from trainlaunch.source.packages import release_of

Stack = Literal["native", "xla"]

_LAST_XLA = (2, 9)


def installed_stack() -> Stack | None:
    """None: there is no torch-neuronx, or only PyPI's placeholder."""
    from importlib import metadata

    try:
        package = metadata.distribution("torch-neuronx")
    except metadata.PackageNotFoundError:
        return None
    if any(re.match(r"torch[-_]xla\b[^;]*$", needed) for needed in package.requires or ()):
        return "xla"
    # Its version starts with torch's, but early native builds had numbers of all kinds.
    adds_device = any(point.group == "torch.backends" for point in package.entry_points)
    if adds_device or release_of(package.version) > _LAST_XLA:
        return "native"
    return None if is_placeholder("torch-neuronx") else "xla"


def is_placeholder(name: str) -> bool:
    from importlib import metadata

    try:
        return "WRONG PACKAGE" in (metadata.distribution(name).read_text("METADATA") or "")
    except metadata.PackageNotFoundError:
        return False
