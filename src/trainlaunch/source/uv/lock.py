"""Turns uv.lock into requirements with `uv export`, for `uv pip install`.

`uv sync` would download from the URLs in the lock, and so go around the job's index to PyPI. It
would also replace the image's build of torch.
"""

import logging
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.job.packages import installed_version
from trainlaunch.source.install import PYPROJECT, UV_LOCK, read_toml
from trainlaunch.source.install_commands import Commands, InstallError, ask
from trainlaunch.source.pip_failure import headline, plain, uv_reason
from trainlaunch.source.uv.settings import FALSE

logger = logging.getLogger("trainlaunch")

_PYPI = "https://pypi.org/simple"
# uv takes a lock to be stale if it is told of another index than the lock was made from.
_NOT_FOR_EXPORT = re.compile(r"UV_(\w*INDEX(_URL)?|FIND_LINKS|FROZEN|LOCKED)")
_PINNED = re.compile(r"[\w.-]+==\S+")


async def export_lock(
    uv: str, commands: Commands, scratch: Path
) -> tuple[list[list[str]], list[str]]:
    """Return batches of requirements to install, and constraints that pin the locked versions."""
    env = {name: v for name, v in commands.environ.items() if not _NOT_FOR_EXPORT.fullmatch(name)}
    env |= {"XDG_CONFIG_HOME": str(scratch), "UV_NO_SYSTEM_CONFIG": "1", "UV_NO_WRAP": "1"}
    common = ("--offline", "--no-cache", "--no-dev", "--python", sys.executable)
    path = scratch / "locked.txt"
    argv = [uv, "export", *common, "--quiet", "--no-editable", "--no-annotate", "--no-header"]
    argv += ["--output-file", str(path)]

    question = (uv, "tree", *common, "--frozen", "--package", "torch", "--depth", "0")
    tree = await in_background(lambda: ask(*question, env=env, cwd=commands.code))
    locked, image = re.search(r"^torch v(\S+)", tree, re.M), installed_version("torch")
    pins = []
    if locked and image and locked[1] in (image, image.partition("+")[0]):
        logger.info(
            "The image's torch %s fits %s. It stays, with what only it needs.", image, UV_LOCK
        )
        argv += ["--prune", "torch"]  # The lock's CUDA libraries are for another build of torch.
        pins.append(f"torch=={locked[1]}")

    mode = "--locked" if commands.environ.get("UV_FROZEN", "").lower() in FALSE else "--frozen"
    result = await commands.run("uv", [*argv, mode], env, commands.code)
    if result.status and "Failed to generate package metadata" in result.output:
        logger.info(
            "%s cannot be checked without a build or a download. It is used as it is.", UV_LOCK
        )
        result = await commands.run("uv", [*argv, "--frozen"], env, commands.code)
    if result.status:
        raise InstallError(_explain(result.output), result)
    lines = list(filter(str.strip, path.read_text("utf-8").replace("\\\n", "").splitlines()))
    pins += [line.partition(" --hash")[0].strip() for line in lines if _PINNED.match(line)]
    return await in_background(lambda: _batches(lines, commands.code)), pins


def _batches(lines: list[str], code: Path) -> list[list[str]]:
    """Group the requirements by the index that they were locked from.

    Two indexes may have different files of one version, so only its own batch names an index.
    Requirements without hashes go apart and last, as pip does not take them with the others.
    """
    registries = {
        f"{package['name']}=={package.get('version')}": package["source"].get("registry", _PYPI)
        for package in read_toml(code / UV_LOCK).get("package", ())
    }
    groups: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for line in lines:
        groups[" --hash=" not in line, registries.get(line.split()[0], _PYPI)].append(line)
    return [
        _source(registry, group[0].partition("==")[0], code, lacks_hashes=lacks_hashes) + group
        for (lacks_hashes, registry), group in sorted(groups.items())
    ]


def _source(registry: str, package: str, code: Path, *, lacks_hashes: bool) -> list[str]:
    """Return the option that names a registry. The job's own index stands in for PyPI."""
    if "://" in registry:
        # Without hashes, a namesake on another index would pass if this one refused the login.
        option = "--index-url" if lacks_hashes else "--extra-index-url"
        return [] if registry.rstrip("/") == _PYPI else [f"{option} {registry}"]
    folder = (code / registry).absolute()
    option = "--extra-index-url" if os.path.isdir(folder / package) else "--find-links"
    return [f"{option} {folder.as_uri()}"]


def _explain(output: str) -> str:
    # A stale lock needs a new resolution, which fails in one of these ways while uv is offline.
    if re.search(r"needs to be updated|No solution found|connectivity is disabled", plain(output)):
        return (
            f"{UV_LOCK} does not match {PYPROJECT}. Run `uv lock` and submit both files, or set "
            "the variable UV_FROZEN=1 to install the lock as it is."
        )
    return headline("uv", UV_LOCK, uv_reason(output))
