"""The system under examination, and how checks run its programs."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlaunch.hardware.machine import Machine

_ANSWER = "trainlaunch-answer:"


@dataclass(frozen=True)
class Result:
    code: int
    output: str
    # Why it failed, in one line. Empty after success.
    problem: str = ""

    @property
    def first_line(self) -> str:
        return self.output.strip().partition("\n")[0]

    @property
    def answer(self) -> Any:
        return json.loads(self.output.partition(_ANSWER)[2].partition("\n")[0])


@dataclass(frozen=True)
class System:
    environ: Mapping[str, str]
    machine: Machine
    root: Path = Path("/")
    # An import from a cold network disk can take minutes.
    timeout: float = 300

    def find(self, name: str, *also: str) -> str | None:
        folders = (self.environ.get("PATH", ""), *(str(self.root / folder) for folder in also))
        return shutil.which(name, path=":".join(folders))

    def run(self, *argv: str, **variables: str) -> Result:
        # Not a pipe, which a daemon that the program leaves behind would hold open.
        with tempfile.TemporaryFile() as log:
            try:
                code = subprocess.call(
                    argv,
                    env={**self.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=self.timeout,
                )
            except subprocess.TimeoutExpired:
                return Result(124, "", f"no answer in {self.timeout:g} s")
            except OSError as failure:
                return Result(127, "", str(failure))
            log.seek(0)
            output = log.read().decode(errors="replace")
        return Result(code, output, _problem(code, output) if code else "")

    def python(self, statements: str, answer: str = "None", **variables: str) -> Result:
        """Run `statements` in a new interpreter, which sends back the expression `answer`."""
        program = (
            # The current folder is not on a job's path, and may hold a folder named torch.
            "import sys; sys.path[:] = filter(None, sys.path); import json\n"
            f"{statements}\nprint({_ANSWER!r} + json.dumps({answer}))"
        )
        result = self.run(sys.executable, "-c", program, **variables)
        if not result.code and _ANSWER not in result.output:
            return Result(1, result.output, "it ended the interpreter")
        return result


def _problem(code: int, output: str) -> str:
    if code < 0:
        return f"it died of signal {-code} ({signal.strsignal(-code)})"
    # An exception's message may go on for lines; it starts after the traceback's last frame.
    _, traceback, rest = output.rpartition("Traceback (most recent call last):\n")
    lines = [line for line in rest.splitlines() if line[:1].isalnum() or line[:1] in ("/", "_")]
    if not lines:
        return f"exit code {code}"
    return lines[0 if traceback else -1].strip()[:300]
