"""Whether the stop signal, which goes to PID 1 alone, would reach the job."""

import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from trainlaunch.doctor.finding import Diagnostic, error, ok, warning
from trainlaunch.doctor.system import System
from trainlaunch.process.signals import handles

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "busybox")
_REMEDY = 'Use ENTRYPOINT ["trainlaunch"], or end the wrapper with: exec trainlaunch "$@"'


def check(system: System) -> Iterator[Diagnostic]:
    try:
        first = psutil.Process(1)
        argv = first.cmdline()
    except psutil.Error:  # macOS, or a /proc that hides other users.
        argv = []
    if not argv or Path(argv[0]).name not in _SHELLS or not _wraps(first, argv):
        yield ok("no shell wrapper as PID 1")
    elif handles(first, signal.SIGTERM):
        yield warning(
            f"PID 1 is a shell ({shlex.join(argv)}). It catches SIGTERM, but the job can save "
            "on a stop only if the shell passes it on at once.",
            _REMEDY,
        )
    else:
        yield error(
            f"PID 1 is a shell ({shlex.join(argv)}) that swallows SIGTERM, so a stopped job "
            "is killed before it can save.",
            _REMEDY,
        )


def _wraps(shell: psutil.Process, argv: Sequence[str]) -> bool:
    """It was handed our command as the container's arguments, or a job runs under it.

    A builder's `sh -c` and a login shell do neither, and say nothing about the entrypoint.
    """
    handed = [word for before, word in pairwise(argv) if not re.fullmatch("-[a-z]*c", before)]
    if "doctor" in " ".join(handed).split():
        return True
    return any(map(_is_job, shell.children(recursive=True)))


def _is_job(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # Jobs of `trainlaunch run` get their signals from it.
        under_run = any(_runs(parent, "run") for parent in process.parents())
        return _runs(process, "train") and not under_run
    return False


def _runs(process: psutil.Process, command: str) -> bool:
    return any(
        "trainlaunch" in Path(word).name and following == command
        for word, following in pairwise(process.cmdline())
    )
