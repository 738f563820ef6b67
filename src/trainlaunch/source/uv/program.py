"""Finds the image's uv, or gets one through pip and keeps it out of the script's environment."""

import logging
import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.job.paths import WARM_POOL
from trainlaunch.source.install_commands import PIP_INSTALL, CommandResult, Commands, InstallError
from trainlaunch.source.pip_failure import explain_install_failure
from trainlaunch.source.uv.pip_settings import PipSettings
from trainlaunch.source.uv.translation import FETCHING

logger = logging.getLogger("trainlaunch")

OLDEST = (0, 8)
_REQUIREMENT = "uv>={}.{}".format(*OLDEST)


class NoUv(InstallError):
    """The image has no uv that we can use, and pip could not get one."""


async def find_or_get_uv(commands: Commands, pip: PipSettings, scratch: Path) -> str:
    environ = commands.environ
    kept = f"{environ[WARM_POOL]}/trainlaunch-uv" if environ.get(WARM_POOL) else None
    places = (shutil.which("uv", path=environ.get("PATH")), f"{sysconfig.get_path('scripts')}/uv")
    for place in dict.fromkeys(filter(None, (*places, kept))):
        if await _usable(os.path.abspath(place)):
            return os.path.abspath(place)

    logger.info("The image has no %s, so pip gets it.", _REQUIREMENT)
    folder = scratch / "uv"
    env = {name: value for name, value in environ.items() if not name.startswith("PIP_")}
    # pip's other settings are about the user's packages: they would send uv among them.
    settings = {
        "config-file": os.devnull,
        "retries": "1",  # Without a network, the job should not wait long to learn that.
        **{name: value for name, value in pip.values.items() if name in FETCHING},
        "root-user-action": "ignore",
    }
    env.update((f"PIP_{name.upper().replace('-', '_')}", value) for name, value in settings.items())
    options = "--quiet --disable-pip-version-check --no-input --no-compile --only-binary :all:"
    argv = (*PIP_INSTALL, *options.split(), "--no-deps", "--target", str(folder), _REQUIREMENT)
    result = await commands.run("pip", argv, env, commands.code)
    if result.status:
        raise NoUv(explain_install_failure(result.output), result)
    program = folder / "bin/uv"
    if not await _usable(str(program)):
        raise NoUv(
            f"uv does not run from {folder}, which may be mounted noexec", CommandResult(1, "")
        )
    if kept:
        await in_background(lambda: _keep(program, Path(kept)))
    return str(program)


async def _usable(program: str) -> bool:
    try:
        words = await in_background(lambda: ask(program, "--version"))
    except OSError:
        return False
    version = re.match(r"uv ((\d+)\.(\d+)\S*)", words)
    if not version or (int(version[2]), int(version[3])) < OLDEST:
        return False
    logger.info("Using uv %s, from %s.", version[1], program)
    return True


def ask(*argv: str, env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
    """For a question that uv answers at once, and whose answer is not for the log."""
    return subprocess.run(
        argv,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    ).stdout


def _keep(program: Path, kept: Path) -> None:
    """For the next job on this instance, which must not find half of it."""
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        os.replace(shutil.copy(program, kept.with_suffix(".part")), kept)
