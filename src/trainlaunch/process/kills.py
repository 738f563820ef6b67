"""Tells the user what we have killed."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress

import psutil

from trainlaunch.diagnose.cause import clip
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.job.secrets import MASKED, Redactor
from trainlaunch.process.writing import OpenFile

log = logging.getLogger("trainlaunch")

_COMMAND = 120
_FILES = 400


class Kills:
    """What this host has killed in one step. The log has all of it, and `notes` what matters."""

    def __init__(self, host: str, redact: Redactor) -> None:
        self.notes: list[str] = []
        self._host = host
        self._redact = redact

    def name(self, process: psutil.Process) -> str:
        command = "a process"
        with suppress(psutil.Error):
            command = " ".join(shlex.join(self._redact.arguments(process.cmdline())).split())
        return f"{clip(command, _COMMAND)} (pid {process.pid})"

    def note(self, who: str, why: str, files: Sequence[OpenFile], *, routine: bool = False) -> None:
        """A `routine` kill is that of a process which had no work left that it could do."""
        note = f"{who} on {self._host}: {why}"
        # A log that is appended to is as good at any length.
        if paths := sorted({file.path for file in files if not file.appends}):
            names = clip(self._redact(name_hosts(paths, most=5)), _FILES)
            note += f". Open for writing, and perhaps incomplete: {names}"
        log.log(logging.INFO if routine else logging.WARNING, "Killing: %s.", note, extra=MASKED)
        if not routine:
            # The reason has room for few, and those that lose a file matter most.
            self.notes.insert(0 if paths else len(self.notes), note)
