"""Looks at what processes are writing: so as not to cut it short, or to say that we did."""

import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from trainlaunch.diagnose.cause import clip
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.job.secrets import MASKED, Redactor

log = logging.getLogger("trainlaunch")

# A file that has not changed for this long is only being kept open.
RECENT = 10.0
# Scripts keep these open from start to end.
_ENDLESS = re.compile(
    r"(?i)(?<![a-z])(logs?|(tf)?events|metrics|history)(?![a-z])"
    r"|\.(txt|out|err|csv|tsv|jsonl|lock|wandb|m?db|sqlite3?)(\.\d+|-\w+)?$"
)
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_COMMAND = 120
_FILES = 400

# Each is told which files are open in a process that this host kills.
before_kills: list[Callable[[list[str]], None]] = []


def is_saving(process: psutil.Process, *, appending: bool = False, within: float = RECENT) -> bool:
    """Whether it is in the middle of a file. Logs and databases, which never end, do not count."""
    with suppress(psutil.Error, OSError):
        return any(
            file.mode != "r"
            and (appending or not file.flags & os.O_APPEND)
            and file.fd > 2
            and not (file.path.startswith(_NOT_FILES) or _ENDLESS.search(Path(file.path).name))
            and _changed_within(file.path, within)
            for file in process.open_files()
        )
    return False


def _changed_within(path: str, seconds: float) -> bool:
    with suppress(OSError):  # It may just have been renamed, which says nothing of the other files.
        return time.time() - os.stat(path).st_mtime < seconds
    return False


def open_for_writing(processes: Iterable[psutil.Process]) -> list[str]:
    paths = set()
    for process in processes:
        with suppress(psutil.Error):
            paths |= {file.path for file in process.open_files() if file.mode != "r"}
    return sorted(path for path in paths if not path.startswith(_NOT_FILES))


def any_changed(folders: Iterable[Path], since: int) -> bool:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(OSError):
                    if os.lstat(os.path.join(parent, name)).st_ctime_ns >= since:
                        return True
    return False


class Kills:
    """What this host has killed in one step, in words for the log and the reason."""

    def __init__(self, host: str, redact: Redactor) -> None:
        self.notes: list[str] = []
        self._host = host
        self._redact = redact

    def name(self, process: psutil.Process) -> str:
        command = "a process"
        with suppress(psutil.Error):
            command = " ".join(shlex.join(self._redact.arguments(process.cmdline())).split())
        return f"{clip(command, _COMMAND)} (pid {process.pid})"

    def note(self, who: str, why: str, files: list[str]) -> None:
        note = f"{who} on {self._host}: {why}"
        if files:
            for tell in before_kills:
                tell(files)
            names = clip(self._redact(name_hosts(files, most=5)), _FILES)
            note += f". Open for writing, and perhaps incomplete: {names}"
        log.warning("Killing: %s.", note, extra=MASKED)
        # The reason has room for few, and those that lose a file matter most.
        self.notes.insert(0 if files else len(self.notes), note)
