"""Versions of installed packages, read from disk without importing them."""

import importlib
import re
from importlib.machinery import PathFinder
from pathlib import Path


def installed_version(name: str) -> str | None:
    importlib.invalidate_caches()  # pip may have run since the last look.
    if name == "torch" and (version := _torch_version()):
        return version
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str | None, parts: int = 2) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:parts]))


def _torch_version() -> str | None:
    """PyPI's metadata says 2.1.0 where ``torch.__version__`` says 2.1.0+cu121."""
    spec = PathFinder.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        text = Path(spec.origin).with_name("version.py").read_text("utf-8", "replace")
    except OSError:
        return None
    match = re.search(r"""^__version__\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE)
    return match[1] if match else None
