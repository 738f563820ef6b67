"""The commands of an install. The agent runs them, so that a stop ends them."""

import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.source.pip_failure import explain_install_failure

PIP_INSTALL = (sys.executable, "-m", "pip", "install")


@dataclass(frozen=True)
class CommandResult:
    """How a command ended, and the last of its output."""

    status: int
    output: str


class InstallError(Exception):
    """A failed install: its headline, and the command that failed."""

    def __init__(self, headline: str, result: CommandResult) -> None:
        super().__init__(headline)
        self.result = result


@dataclass
class Commands:
    """Where one install's commands run."""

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
