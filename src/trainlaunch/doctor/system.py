"""What every check works with: the system under examination, and the findings that it reports."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainlaunch.hardware.machine import Machine

_ANSWER = "trainlaunch-answer:"

_PACKAGES = {
    "libarchive.so": "libarchive13 (Amazon Linux: libarchive)",
    "libcudart.so": "NVIDIA's CUDA runtime of that version",
    "libfabric.so": "libfabric with AWS's EFA installer, which puts it in /opt/amazon/efa",
    "libhwloc.so": "libhwloc15 (Amazon Linux: hwloc-libs)",
}
_LOADER_ERROR = re.compile(r"error while loading shared|symbol lookup error|version `.*' not found")


@dataclass(frozen=True)
class Diagnostic:
    level: Literal["ok", "warning", "error"]
    what: str
    remedy: str = ""


def ok(what: str) -> Diagnostic:
    return Diagnostic("ok", what)


def warning(what: str, remedy: str) -> Diagnostic:
    """Report that jobs would run slower, or lack a part that only some of them need."""
    return Diagnostic("warning", what, remedy)


def error(what: str, remedy: str) -> Diagnostic:
    """Report that a job would break."""
    return Diagnostic("error", what, remedy)


@dataclass(frozen=True)
class ProgramRun:
    """How a program that a check has run ended, and what it printed."""

    code: int
    output: str
    # Why the program failed, in one line. It is empty after a success.
    problem: str = ""

    @property
    def first_line(self) -> str:
        return self.output.strip().partition("\n")[0]

    @property
    def answer(self) -> Any:
        return json.loads(self.output.partition(_ANSWER)[2].partition("\n")[0])


@dataclass(frozen=True)
class System:
    """The machine under examination. Checks run its programs and ask its loader through this."""

    environ: Mapping[str, str]
    machine: Machine
    root: Path = Path("/")
    # An import from a cold network disk can take minutes.
    timeout: float = 300

    def find(self, name: str, *also: str) -> str | None:
        """Look for a program on PATH, and then in the folders `also`."""
        folders = (self.environ.get("PATH", ""), *(str(self.root / folder) for folder in also))
        return shutil.which(name, path=":".join(folders))

    def run(self, *argv: str, **variables: str) -> ProgramRun:
        # The output goes to a file, since a daemon that the program leaves behind would hold a pipe
        # open.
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
                return ProgramRun(124, "", f"no answer in {self.timeout:g} s")
            except OSError as failure:
                return ProgramRun(127, "", str(failure))
            log.seek(0)
            output = log.read().decode(errors="replace")
        return ProgramRun(code, output, _problem(code, output) if code else "")

    def python(self, statements: str, answer: str = "None", **variables: str) -> ProgramRun:
        """Run `statements` in a new interpreter, which sends back the expression `answer`."""
        program = (
            # The current folder is not on a job's path, and may hold a folder named torch.
            "import sys; sys.path[:] = filter(None, sys.path); import json\n"
            f"{statements}\nprint({_ANSWER!r} + json.dumps({answer}))"
        )
        result = self.run(sys.executable, "-c", program, **variables)
        if not result.code and _ANSWER not in result.output:
            return ProgramRun(1, result.output, "it ended the interpreter")
        return result

    def missing_libraries(self, file: Path, also: Iterable[Path] = ()) -> list[str]:
        """List the libraries that `file` needs, however indirectly, and that the loader lacks.

        The loader also searches the folders `also`.
        """
        ldd = shutil.which("ldd", path=os.defpath) or "ldd"
        listing = self.run(ldd, str(file), LC_ALL="C", **self._search_path(also)).output
        return list(dict.fromkeys(re.findall(r"(\S+) => not found", listing)))

    def load_problem(self, library: Path | str, also: Iterable[Path] = ()) -> str:
        """Say why `library` fails to load with every symbol bound, as NCCL and Neuron load it."""
        load = f"import ctypes; ctypes.CDLL({str(library)!r})"
        return self.python(load, **self._search_path(also)).problem.removeprefix("OSError: ")

    def start_problem(self, program: Path, also: Iterable[Path] = ()) -> str:
        """Say why the loader or the CPU cannot start `program`.

        Other failures do not count, since the program may not know `--help`.
        """
        result = self.run(str(program), "--help", LC_ALL="C", **self._search_path(also))
        cannot_start = result.code in (127, -signal.SIGILL) or _LOADER_ERROR.search(result.problem)
        return result.problem if cannot_start else ""

    def _search_path(self, also: Iterable[Path]) -> dict[str, str]:
        folders = (self.environ.get("LD_LIBRARY_PATH"), *map(str, also))
        return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def library_remedy(names: Sequence[str]) -> str:
    packages = (
        _PACKAGES.get(name.partition(".so")[0] + ".so", f"the package that has {name}")
        for name in names
    )
    return f"Install {' and '.join(packages)}, or put the folder on LD_LIBRARY_PATH."


def _problem(code: int, output: str) -> str:
    """Choose the one line of a failed program's output that says why it failed."""
    if code < 0:
        return f"it died of signal {-code} ({signal.strsignal(-code)})"
    # An exception's message may have several lines. The first follows the traceback's last frame.
    _, traceback, rest = output.rpartition("Traceback (most recent call last):\n")
    lines = [line for line in rest.splitlines() if line[:1].isalnum() or line[:1] in ("/", "_")]
    if not lines:
        return f"exit code {code}"
    return lines[0 if traceback else -1].strip()[:300]
