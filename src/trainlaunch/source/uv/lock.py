"""Turns uv.lock into requirements. `uv sync` would ignore pip's index and the image's torch."""

import logging
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.job.packages import installed_version
from trainlaunch.source.install import PYPROJECT, UV_LOCK, read_toml
from trainlaunch.source.install_commands import Commands, InstallError
from trainlaunch.source.pip_failure import plain
from trainlaunch.source.uv.failure import explain_uv_failure
from trainlaunch.source.uv.pip_settings import TRUE, PipSettings, as_url
from trainlaunch.source.uv.program import ask

logger = logging.getLogger("trainlaunch")

_PYPI = "https://pypi.org/simple"
# With another index than the one that it was made from, uv takes a lock for stale.
_NOT_FOR_EXPORT = re.compile(r"UV_(\w*INDEX(_URL)?|FIND_LINKS|FROZEN|LOCKED)")


@dataclass(frozen=True)
class Locked:
    """The lines of a lock's requirements. pip takes those with hashes only by themselves."""

    hashed: list[str]
    others: list[str]
    kept_torch: list[str]

    @property
    def pins(self) -> list[str]:
        """Constraints that keep a later install from changing what is locked."""
        lines = (line.partition(" --hash")[0].strip() for line in (*self.hashed, *self.others))
        return [line for line in lines if re.match(r"[\w.-]+==", line)] + self.kept_torch


async def export_lock(uv: str, commands: Commands, scratch: Path) -> Locked:
    env = {name: v for name, v in commands.environ.items() if not _NOT_FOR_EXPORT.fullmatch(name)}
    env |= {"XDG_CONFIG_HOME": str(scratch), "UV_NO_SYSTEM_CONFIG": "1", "UV_NO_WRAP": "1"}
    common = ("--quiet", "--offline", "--no-cache", "--no-dev", "--python", sys.executable)
    question = (uv, "tree", *common[1:], "--frozen", "--package", "torch", "--depth", "0")
    tree = await in_background(lambda: ask(*question, env=env, cwd=commands.code))
    locked, image = re.search(r"^torch v(\S+)", tree, re.M), installed_version("torch")
    keep = bool(locked and image and locked[1] in (image, image.partition("+")[0]))

    path = scratch / "locked.txt"
    argv = [uv, "export", *common, "--no-editable", "--no-annotate", "--no-header", "-o", str(path)]
    if keep:  # The lock's CUDA libraries are for another build of it.
        logger.info(
            "The image's torch %s fits %s. It stays, with what only it needs.", image, UV_LOCK
        )
        argv += ["--prune", "torch"]
    mode = "--frozen" if commands.environ.get("UV_FROZEN", "").lower() in TRUE else "--locked"
    result = await commands.run("uv", [*argv, mode], env, commands.code)
    if result.status and "Failed to generate package metadata" in result.output:
        logger.info(
            "%s cannot be checked without a build or a download. It is used as it is.", UV_LOCK
        )
        result = await commands.run("uv", [*argv, "--frozen"], env, commands.code)
    if result.status:
        raise InstallError(_explain(result.output), result)
    text = path.read_text("utf-8").replace("\\\n", "")
    lines = [line for line in text.splitlines() if line.strip()]
    return Locked(
        [line for line in lines if " --hash=" in line],
        [line for line in lines if " --hash=" not in line],
        [f"torch=={locked[1]}"] if locked and keep else [],
    )


def _explain(output: str) -> str:
    # Offline, the new resolution that a stale lock needs fails for want of an index.
    if re.search(r"needs to be updated|No solution found|connectivity is disabled", plain(output)):
        return (
            f"{UV_LOCK} does not match {PYPROJECT}. Run `uv lock` and submit both files, or set "
            "the variable UV_FROZEN=1 to install the lock as it is."
        )
    return explain_uv_failure(output).replace("the dependencies", UV_LOCK, 1)


def add_lock_sources(pip: PipSettings, code: Path) -> None:
    """pip's index stands in for PyPI. Any other that the lock names is searched as well."""
    for package in read_toml(code / UV_LOCK).get("package", ()):
        registry = package.get("source", {}).get("registry", _PYPI)
        if "://" not in registry:
            index = os.path.isdir(code / registry / package["name"])
            pip.add("extra-index-url" if index else "find-links", as_url(registry, code))
        elif registry.rstrip("/") not in map(
            _bare, [_PYPI, *pip.items("index-url"), *pip.items("extra-index-url")]
        ):
            pip.add("extra-index-url", registry)


def _bare(url: str) -> str:
    """As a lock spells it: without credentials."""
    return re.sub(r"(?<=://)[^/]*@", "", url).rstrip("/")
