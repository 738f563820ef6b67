"""Runs the commands of an install, and makes the files that give them credentials."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.source.pip_failure import explain_install_failure

PIP = (sys.executable, "-m", "pip")
PIP_INSTALL = (*PIP, "install")
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class CommandResult:
    """How a command ended, and the last of its output."""

    status: int
    output: str


class InstallError(Exception):
    """An install has failed. The text is the headline, and `result` is the failed command's."""

    def __init__(self, headline: str, result: CommandResult) -> None:
        super().__init__(headline)
        self.result = result


@dataclass
class Commands:
    """The means to run one install's commands. The supervisor starts them, so a stop ends them."""

    run: Callable[[str, Sequence[str], Mapping[str, str], Path], Awaitable[CommandResult]]
    """Takes a name for messages, the arguments, the whole environment and the folder."""
    code: Path
    environ: Mapping[str, str] = field(repr=False)
    pip_seconds: float = 0.0

    async def pip(self, arguments: Sequence[str]) -> None:
        start = time.monotonic()
        result = await self.run("pip", (*PIP_INSTALL, *arguments), self.environ, self.code)
        self.pip_seconds += time.monotonic() - start
        if result.status:
            raise InstallError(explain_install_failure(result.output), result)


def ask(*argv: str, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Return the output of a quick command, which is kept out of the log. It is empty on error."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
        )
    return ""


def in_memory(content: bytes) -> str:
    """Make a file that is on no disk, and return its path. It lasts as long as this process."""
    # conda's builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"trainlaunch", _MFD_CLOEXEC)
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, content)
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def home(environ: Mapping[str, str]) -> str:
    """Return the home folder that an installer has under these variables."""
    return environ.get("HOME") or os.path.expanduser("~")
