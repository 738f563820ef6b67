"""Decides what is installed before the script starts."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job.documents import read_text
from trainlaunch.job.paths import REQUIREMENTS, WARM_POOL
from trainlaunch.source.entry import Entry

logger = logging.getLogger("trainlaunch")

_SETUP, PYPROJECT = "setup.py", "pyproject.toml"
UV_LOCK = "uv.lock"
_LOCKS = (
    UV_LOCK,
    "poetry.lock",
    "Pipfile.lock",
    "pdm.lock",
    "pylock.toml",
    "pylock.*.toml",
    "requirements*.lock",
    "pixi.lock",
    "conda-lock.yml",
)
# When pip takes this many seconds, the log suggests quicker ways.
SLOW = 15.0


@dataclass(frozen=True)
class Install:
    """What to install from the code folder."""

    project: bool
    requirements: str | None
    locked: bool
    """True if uv.lock is installed. The lock then decides whether the project is installed too."""
    env: dict[str, str]
    """The variables that only the installer gets, on top of the job's environment."""
    secrets: tuple[str, ...] = field(repr=False)

    @property
    def targets(self) -> tuple[str, ...]:
        return (".",) * self.project + (("-r", self.requirements) if self.requirements else ())


def plan_install(
    code: Path,
    entry: Entry,
    mode: str,
    environ: Mapping[str, str],
    installer: str = "pip",
    named: str | None = None,
) -> Install | None:
    """Return what to install, or None if there is nothing.

    `named` is a requirements file that the job has named. The default mode installs only that file.
    """
    listing = named or REQUIREMENTS
    found = [name for name in (listing, _SETUP) if os.path.isfile(code / name)]
    if named and named not in found:
        raise JobError(f"{named} is not in {code}. Correct `requirements` in SourceCode.")
    if _SETUP not in found and _declares_project(code, strict=mode == "all"):
        found.append(PYPROJECT)
    if mode == "all":
        wanted = found
    elif mode == "default" and named:
        wanted = [named]
    elif mode == "default" and entry.python_args:
        wanted = [name for name in found if name != PYPROJECT]
    else:
        wanted = []
    if skipped := [name for name in found if name not in wanted]:
        logger.info(
            "Not installed: %s. To install, set the hyperparameter sagemaker_trainlaunch_install "
            "to all (in a local run: --set install=all).",
            " and ".join(skipped),
        )
    has_lock = all(os.path.isfile(code / name) for name in (UV_LOCK, PYPROJECT))
    locked = has_lock and installer == "uv" and mode == "all"
    _name_unused_locks(code, locked)
    if not wanted and not locked:
        return None

    defaults = {
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_INPUT": "1",
        "PIP_ROOT_USER_ACTION": "ignore",
        **_warm_pool_cache(environ),
    }
    env = {name: value for name, value in defaults.items() if not environ.get(name)}
    env["PYTHONUTF8"] = "1"  # Otherwise pip and setup.py read files in the locale's encoding.
    secrets: tuple[str, ...] = ()
    if arn := environ.get("CA_REPOSITORY_ARN", "").strip():
        from trainlaunch.source.codeartifact import log_in

        login, token = log_in(arn, environ, installer)
        env.update(login)
        secrets = (token,)
    project = not locked and wanted != [listing]
    return Install(project, listing if listing in wanted else None, locked, env, secrets)


def quicker_ways(seconds: float, installer: str, environ: Mapping[str, str]) -> str | None:
    """Return advice for the log if pip took long."""
    if seconds < SLOW:
        return None
    ways = []
    if installer == "pip":
        ways.append(
            "set the hyperparameter sagemaker_trainlaunch_installer to uv "
            "(in a local run: --set installer=uv)"
        )
    if not environ.get(WARM_POOL):
        ways.append("keep downloads and built wheels in a warm pool")
    ways.append("put the packages in the image")
    return f"pip took {seconds:.0f} s. To start sooner, {', or '.join(ways)}."


def read_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document: dict[str, Any] = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise JobError(f"{path} is not valid TOML: {error}. Correct it.") from None
    return document


def _name_unused_locks(code: Path, locked: bool) -> None:
    names = [path.name for pattern in _LOCKS for path in sorted(code.glob(pattern))]
    if locked:
        names.remove(UV_LOCK)
    if not names:
        return
    if locked:
        remedy = f"{UV_LOCK} is installed instead."
    elif UV_LOCK in names:
        remedy = (
            f"To install {UV_LOCK} as locked, keep its {PYPROJECT} beside it, and set the "
            "hyperparameters sagemaker_trainlaunch_installer to uv and "
            "sagemaker_trainlaunch_install to all."
        )
    else:
        remedy = f"To install the locked versions, export them to {REQUIREMENTS}."
    logger.info("Lock file not used: %s. %s", " and ".join(names), remedy)


def _declares_project(code: Path, *, strict: bool) -> bool:
    """Say whether pyproject.toml describes a package. Many such files only configure tools."""
    path = code / PYPROJECT
    if not os.path.isfile(path):
        return False
    try:
        document = read_toml(path)
    except JobError:
        if strict:
            raise
        return False
    tools = document.get("tool")
    return (
        "project" in document
        or (isinstance(tools, dict) and "poetry" in tools)
        or ("build-system" in document and os.path.isfile(code / "setup.cfg"))
    )


def _warm_pool_cache(environ: Mapping[str, str]) -> dict[str, str]:
    folder = environ.get(WARM_POOL)
    if not folder:
        return {}
    if environ.get("PIP_NO_CACHE_DIR"):
        logger.info("PIP_NO_CACHE_DIR is set, so wheels are not kept in the warm pool's cache.")
        return {}
    return {"PIP_CACHE_DIR": os.path.join(folder, "pip")}
