"""The course of an install with uv. Where uv cannot do what pip would, pip does it."""

import logging
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.source.in_memory import in_memory
from trainlaunch.source.install import UV_LOCK, Install
from trainlaunch.source.install_commands import CommandResult, Commands, InstallError
from trainlaunch.source.uv import bytecode
from trainlaunch.source.uv.failure import (
    explain_uv_failure,
    needs_another_torch,
    why_pip_may_succeed,
)
from trainlaunch.source.uv.lock import Locked, add_lock_sources, export_lock
from trainlaunch.source.uv.pip_settings import LeftToPip, PipSettings, read_pip_settings
from trainlaunch.source.uv.program import NoUv, find_or_get_uv
from trainlaunch.source.uv.translation import refuse_what_only_pip_does, translate

logger = logging.getLogger("trainlaunch")


async def install_with_uv(install: Install, commands: Commands, scratch: Path) -> None:
    installer = _Installer(commands, scratch)
    if install.locked:
        await installer.install_uv_lock()
    if install.targets:
        await installer.install(install)


@dataclass
class _Installer:
    """One job's installs: its lock, and then the rest."""

    commands: Commands
    scratch: Path
    program: str | None = None
    pins: list[str] = field(default_factory=list)

    async def install(self, install: Install) -> None:
        try:
            pip = await self._settings(install.requirements)
            _check_that_uv_fits(pip)
            # For pip, one hash makes all required. What `uv export` wrote has none for the project.
            if pip.has_hashes and not install.locked:
                pip.values["require-hashes"] = "1"
            # With hashes, every version is pinned already.
            hold_torch = not pip.flag("require-hashes")
            # uv builds a folder that is named here anew. Else it may take an old build of it.
            await self._with_uv(pip, [*install.targets, *pip.folders], hold_torch=hold_torch)
        except (LeftToPip, NoUv) as reason:
            _say_that_pip_installs(reason)
            await self.commands.pip([*install.targets, *_file("-c", self.pins)])

    async def install_uv_lock(self) -> None:
        try:
            pip = await self._settings(None)
        except LeftToPip as fault:
            raise InstallError(
                f"Cannot install {UV_LOCK}: {fault}. Correct that.", CommandResult(1, "")
            ) from None
        try:
            locked = await export_lock(await self._program(pip), self.commands, self.scratch)
        except NoUv as error:
            raise InstallError(
                f"{UV_LOCK} needs uv. Put uv in the image, or on the job's index. {error}",
                error.result,
            ) from None
        self.pins = locked.pins
        await in_background(lambda: add_lock_sources(pip, self.commands.code))
        if not locked.hashed and not locked.others:
            return
        try:
            _check_that_uv_fits(pip)
            pip.values["no-deps"] = "1"
            folders = [line for line in locked.others if line.startswith(".") and ";" not in line]
            lines = _file("-r", locked.hashed + locked.others)
            await self._with_uv(pip, [*lines, *folders], hold_torch=False)
        except LeftToPip as reason:
            _say_that_pip_installs(reason)
            await self._lock_with_pip(locked, pip)

    async def _lock_with_pip(self, locked: Locked, pip: PipSettings) -> None:
        names = ("extra-index-url", "find-links")
        sources = [f"--{name} {url}" for name in names for url in pip.items(name)]
        for lines in filter(None, (locked.hashed, locked.others)):
            await self.commands.pip(["--no-deps", *_file("-r", sources + lines)])

    async def _settings(self, listing: str | None) -> PipSettings:
        code = self.commands.code
        requirements = code / listing if listing else None
        return await in_background(
            lambda: read_pip_settings(self.commands.environ, code, requirements)
        )

    async def _program(self, pip: PipSettings) -> str:
        self.program = self.program or await find_or_get_uv(self.commands, pip, self.scratch)
        return self.program

    async def _with_uv(self, pip: PipSettings, targets: Sequence[str], *, hold_torch: bool) -> None:
        code, environ = self.commands.code, self.commands.environ
        said = await in_background(lambda: translate(pip, environ, code))
        argv = [await self._program(pip), "pip", "install", "--python", sys.executable]
        argv += [*said.arguments, *_file("--build-constraints", said.build_lines), *targets]
        env = {**environ, **said.env, "UV_NO_WRAP": "1"}
        repository = environ.get("CA_REPOSITORY_ARN") and environ.get("PIP_INDEX_URL")
        if repository and pip.items("index-url") == [repository]:
            env["UV_DEFAULT_INDEX"] = repository  # The job's choice beats the image's.
        target = pip.values.get("target")
        folders = [code / target] if target else _site_packages()
        before = bytecode.records(folders)

        async def attempt(*pins: str) -> CommandResult:
            constraints = _file("-c", [*said.lines, *self.pins, *pins])
            return await self.commands.run("uv", [*argv, *constraints], env, code)

        # Left free, uv takes the newest torchvision, and with it another torch.
        torch = _torch() if hold_torch and not target else None
        result = await (attempt(f"torch=={torch.version}") if torch else attempt())
        if torch and result.status and needs_another_torch(result.output):
            logger.info("The requirements rule out the image's torch. uv looks for another.")
            result = await attempt()
        if result.status:
            if find_spec("pip") and (reason := why_pip_may_succeed(result.output, pip.sources())):
                raise LeftToPip(reason)
            raise InstallError(explain_uv_failure(result.output), result)
        if pip.flag("compile", True):
            await bytecode.compile_new(before, folders, self.commands, self.scratch)


def _check_that_uv_fits(pip: PipSettings) -> None:
    """uv reads and writes one Python's own site-packages, and knows no other folder."""
    refuse_what_only_pip_does(pip)
    if "target" in pip.values:
        return
    folders = _site_packages()
    for folder in folders:
        if folder.exists() and not os.access(folder, os.W_OK):
            raise LeftToPip(f"{folder} is read-only, and uv cannot install to the user's folder")
    if (torch := _torch()) and (home := Path(str(torch.locate_file(""))).resolve()) not in folders:
        raise LeftToPip(f"uv would not see the torch in {home}, and might install another")


def _say_that_pip_installs(reason: Exception) -> None:
    logger.warning("pip installs in place of uv: %s.", str(reason).rstrip("."))


def _site_packages() -> list[Path]:
    return list({Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")})


def _torch() -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name="torch")), None)


def _file(option: str, lines: Sequence[str]) -> list[str]:
    """In memory, as a URL may hold credentials."""
    return [option, in_memory(os.fsencode("\n".join(lines) + "\n"))] if lines else []
