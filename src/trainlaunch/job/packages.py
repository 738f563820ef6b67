"""Finds out which versions of packages are installed, without importing them."""

import importlib
import re
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal

Stack = Literal["native", "xla"]

_LAST_XLA = (2, 9)


def installed_version(name: str) -> str | None:
    importlib.invalidate_caches()  # pip may have run since the last call.
    if name == "torch" and (version := _torch_version()):
        return version
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str | None, parts: int = 2) -> tuple[int, ...]:
    """Return the leading numbers of a version, such as (2, 1) for "2.1.0+cu121"."""
    return tuple(map(int, re.findall(r"\d+", version or "")[:parts]))


def installed_stack() -> Stack | None:
    """Tell apart the two products that are named torch-neuronx.

    None means that the package is missing, or is only PyPI's placeholder.
    """
    from importlib import metadata

    try:
        package = metadata.distribution("torch-neuronx")
    except metadata.PackageNotFoundError:
        return None
    if any(re.match(r"torch[-_]xla\b[^;]*$", needed) for needed in package.requires or ()):
        return "xla"
    # The package's version starts with torch's, except in early native builds. Those are known by
    # the device that they register.
    adds_device = any(point.group == "torch.backends" for point in package.entry_points)
    if adds_device or release_of(package.version) > _LAST_XLA:
        return "native"
    return None if is_placeholder("torch-neuronx") else "xla"


def is_placeholder(name: str) -> bool:
    """True if the package is the stub on PyPI, which only raises ImportError."""
    from importlib import metadata

    try:
        return "WRONG PACKAGE" in (metadata.distribution(name).read_text("METADATA") or "")
    except metadata.PackageNotFoundError:
        return False


def _torch_version() -> str | None:
    """Read torch's `version.py`, since its metadata may say 2.1.0 for 2.1.0+cu121."""
    spec = PathFinder.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        text = Path(spec.origin).with_name("version.py").read_text("utf-8", "replace")
    except OSError:
        return None
    match = re.search(r"""^__version__\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE)
    return match[1] if match else None
