"""Gets uv and runs it, and hands the install to pip where uv cannot do it."""

import logging
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.job.paths import WARM_POOL
from trainlaunch.source.install import UV_LOCK, Install
from trainlaunch.source.install_commands import (
    PIP_INSTALL,
    CommandResult,
    Commands,
    InstallError,
    ask,
    in_memory,
)
from trainlaunch.source.pip_failure import explain_install_failure, headline, uv_reason
from trainlaunch.source.uv.lock import export_lock
from trainlaunch.source.uv.settings import (
    LeftToPip,
    PipSettings,
    add_requirements,
    is_on,
    pip_lacks_an_index,
    read_pip_settings,
    uv_arguments,
    uv_constraints,
    uv_environment,
    uvs_own_settings,
)

logger = logging.getLogger("trainlaunch")

_OLDEST = (0, 8)
_REQUIREMENT = "uv>={}.{}".format(*_OLDEST)


async def install_with_uv(install: Install, commands: Commands, scratch: Path) -> None:
    """Install the lock, if there is one, and then the project and the requirements."""
    if not find_spec("pip"):
        logger.warning("This Python has no pip, so uv is given no settings from a pip.conf.")
    # pip is slow to start, so it lists its settings while we get uv.
    reading = in_background(lambda: _settings_or_reason(commands))
    try:
        uv = await _find_uv(commands) or await _get_uv(commands, scratch)
    except InstallError as error:
        if install.locked:
            remedy = "Put uv in the image, or on the job's index."
            raise InstallError(f"{UV_LOCK} needs uv. {remedy} {error}", error.result) from None
        await _leave_to_pip(commands, await reading, install.targets, error)
        return
    installer = _Installer(commands, uv, await reading)

    pins: list[str] = []
    if install.locked:
        batches, pins = await export_lock(uv, commands, scratch)
        for batch in batches:
            await installer.install(_file("-r", batch), batch, is_lock=True)
    if install.targets:
        lines = [f"-r {install.requirements}"] if install.requirements else []
        await installer.install(install.targets, lines, pins=pins if install.locked else None)


@dataclass(frozen=True)
class _Installer:
    commands: Commands
    uv: str
    settings: PipSettings | LeftToPip

    async def install(
        self,
        targets: Sequence[str],
        lines: Sequence[str],
        *,
        is_lock: bool = False,
        pins: Sequence[str] | None = None,
    ) -> None:
        """Install `targets`, which are arguments for either installer.

        `lines` are the requirements that the arguments stand for. `is_lock` says that they come
        from the lock, and `pins` holds the versions of a lock that is installed already.
        """
        targets = [*["--no-deps"] * is_lock, *targets, *_file("-c", pins or ())]
        has_hashes = is_lock and " --hash=" in lines[-1]
        leave = partial(_leave_to_pip, self.commands, self.settings, targets, has_hashes=has_hashes)
        try:
            if isinstance(self.settings, LeftToPip):
                raise self.settings
            pip = dict(self.settings)
            if is_lock:
                pip.pop("no-deps", None)  # uv refuses an argument that is given twice.
            # uv checks a lock's hashes anyway. If it required hashes, it would refuse the project
            # itself, and any constraint that is a range.
            if is_lock or pins is not None:
                pip.setdefault("require-hashes", "0")
            result = await self._run_uv(pip, targets, lines, is_lock)
        except LeftToPip as reason:
            await leave(reason)
            return
        if result.status:
            failure = headline("uv", None, uv_reason(result.output))
            await leave(InstallError(failure, result), has_tried=True)

    async def _run_uv(
        self, pip: PipSettings, targets: Sequence[str], lines: Sequence[str], is_lock: bool
    ) -> CommandResult:
        code, environ = self.commands.code, self.commands.environ
        # uv builds a project anew only if an argument names it. Otherwise it may use an old build.
        projects = await in_background(lambda: add_requirements(pip, lines, code))
        argv = [self.uv, "pip", "install", "--python", sys.executable, *uv_arguments(pip)]
        argv += [*targets, *projects, *_file("-c", uv_constraints(pip, environ, code))]
        torch = None if "target" in pip else _check_site_packages()
        env = await in_background(lambda: uv_environment(pip, environ, code))
        if is_lock:  # The version is pinned, so the first index that has it is the right one.
            env["UV_INDEX_STRATEGY"] = "unsafe-first-match"
        elif torch and not is_on(pip, "require-hashes"):
            # Left free, uv would take the newest torchvision, and another torch along with it.
            held = [*argv, *_file("-c", [f"torch=={torch}"])]
            result = await self.commands.run("uv", held, env, code)
            if not (
                result.status and re.search(r"No solution.* torch==", uv_reason(result.output))
            ):
                return result
            logger.info("The requirements rule out the image's torch. uv looks for another.")
        return await self.commands.run("uv", argv, env, code)


def _settings_or_reason(commands: Commands) -> PipSettings | LeftToPip:
    try:
        return read_pip_settings(commands.environ, commands.code)
    except LeftToPip as reason:
        return reason


async def _leave_to_pip(
    commands: Commands,
    settings: PipSettings | LeftToPip,
    targets: Sequence[str],
    reason: LeftToPip | InstallError,
    *,
    has_hashes: bool = False,
    has_tried: bool = False,
) -> None:
    """Let pip install, unless that could go around a private index. `has_tried` is about uv.

    pip does not know of an index that only uv's settings name, and would ask PyPI for a private
    package. That is safe only if the files are checked against hashes.
    """
    why = str(reason).rstrip(".")
    result = reason.result if isinstance(reason, InstallError) else CommandResult(1, "")
    if not find_spec("pip"):
        raise InstallError(f"{why}.", result)
    pip = {} if isinstance(settings, LeftToPip) else settings
    if not has_hashes and pip_lacks_an_index(
        pip, uvs_own_settings(commands.environ, commands.code)
    ):
        raise InstallError(
            f"{why}. pip cannot take over, as it does not know an index that uv's settings name. "
            "Give pip that index too, or set installer=pip.",
            result,
        )
    logger.warning("pip installs in place of uv: %s.", why)
    try:
        await commands.pip(targets)
    except InstallError as error:
        if not has_tried:
            raise
        raise InstallError(f"{error} (Before that, {reason})", error.result) from None


def _check_site_packages() -> str | None:
    """uv sees and writes only this Python's own site-packages. Return the torch version there."""
    folders = {Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")}
    for folder in folders:
        if folder.exists() and not os.access(folder, os.W_OK):
            raise LeftToPip(f"{folder} is read-only, and uv cannot install to the user's folder")
    for torch in metadata.distributions(name="torch"):
        if (place := Path(str(torch.locate_file(""))).resolve()) not in folders:
            raise LeftToPip(f"uv would not see the torch in {place}, and might install another")
        return torch.version
    return None


async def _find_uv(commands: Commands) -> str | None:
    """Look in the image, and then in the warm pool."""
    on_path = shutil.which("uv", path=commands.environ.get("PATH"))
    places = (on_path, f"{sysconfig.get_path('scripts')}/uv", _in_warm_pool(commands))
    for place in dict.fromkeys(map(os.path.abspath, filter(None, places))):
        if await _is_usable(place):
            return place
    return None


async def _get_uv(commands: Commands, scratch: Path) -> str:
    """Have pip put uv into a folder that the script does not see."""
    logger.info("The image has no %s, so pip gets it.", _REQUIREMENT)
    folder = scratch / "uv"
    # These settings are meant for the user's packages, and would keep pip from getting uv.
    off = dict.fromkeys(("PIP_USER", "PIP_REQUIRE_HASHES", "PIP_REQUIRE_VIRTUALENV"), "0")
    # With one retry, a job without a network does not wait long to learn that.
    options = "--quiet --retries 1 --no-compile --only-binary :all: --no-deps --target"
    argv = (*PIP_INSTALL, *options.split(), str(folder), _REQUIREMENT)
    result = await commands.run("pip", argv, {**commands.environ, **off}, commands.code)
    if result.status:
        raise InstallError(explain_install_failure(result.output), result)
    program = f"{folder}/bin/uv"
    if not await _is_usable(program):
        failure = f"uv does not run from {folder}, which may be mounted noexec"
        raise InstallError(failure, CommandResult(1, ""))
    if kept := _in_warm_pool(commands):
        await in_background(lambda: _keep(program, kept))
    return program


def _in_warm_pool(commands: Commands) -> str | None:
    pool = commands.environ.get(WARM_POOL)
    return f"{pool}/trainlaunch-uv" if pool else None


def _keep(program: str, kept: str) -> None:
    """Keep uv for the next job on this instance, which must never find half of the file."""
    with suppress(OSError):
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        os.replace(shutil.copy(program, f"{kept}.part"), kept)


async def _is_usable(program: str) -> bool:
    version = re.match(r"uv ((\d+)\.(\d+)\S*)", await in_background(lambda: ask(program, "-V")))
    if not version or (int(version[2]), int(version[3])) < _OLDEST:
        return False
    logger.info("Using uv %s, from %s.", version[1], program)
    return True


def _file(option: str, lines: Sequence[str]) -> list[str]:
    """Return arguments that name a file of these lines. A URL among them may hold credentials."""
    return [option, in_memory(os.fsencode("\n".join(lines) + "\n"))] if lines else []
