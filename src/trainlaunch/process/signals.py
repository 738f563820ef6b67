"""Sends signals, and reads from /proc what a process is and which signals it handles.

Processes are held as `psutil.Process`, which knows when its pid has passed to another.
"""

import asyncio
import logging
import math
import os
import shlex
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGTERM, Signals

import psutil

from trainlaunch.diagnose.cause import clip
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.job.secrets import MASKED, Redactor
from trainlaunch.process.busy import OpenFile

# These start a program and wait for it, without passing signals on.
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "zsh", "time"}
# In /proc/PID/stat, counted from the state.
_FLAGS, _EXIT_CODE = 6, 49
_PF_FORKNOEXEC = 0x40
_LOADER_WORKER = "pt_data_worker"


def is_background(process: psutil.Process) -> bool:
    """A shell starts its background jobs with SIGQUIT ignored."""
    return ignores(process, signal.SIGQUIT)


def has_own_handler(process: psutil.Process, number: int = signal.SIGTERM) -> bool:
    """Bash catches all signals for an EXIT trap, even SIGVTALRM, and then leaves at once."""
    exit_trap_only = is_shell(process) and handles(process, signal.SIGVTALRM)
    return handles(process, number) and not exit_trap_only


def forward(process: psutil.Process, number: int) -> int:
    """Pass a signal to the first handlers of it, and count them. It would kill any other."""
    with suppress(psutil.Error):
        if has_own_handler(process, number):
            process.send_signal(number)
            return 1
        if is_shell(process):
            return sum(forward(child, number) for child in process.children())
    return 0


def send(processes: list[psutil.Process], *numbers: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def handles(process: psutil.Process, number: int) -> bool:
    return _has(process, "SigCgt", number)


def ignores(process: psutil.Process, number: int) -> bool:
    return _has(process, "SigIgn", number)


def find(pid: int, parent: int | None = None) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process if parent in (None, process.ppid()) else None
    return None


def ancestors(process: psutil.Process) -> list[int]:
    """Their pids, from its parent up. There is always one."""
    pids: list[int] = []
    parent: psutil.Process | None = process
    with suppress(psutil.Error):
        while parent and (pid := parent.ppid()):
            pids.append(pid)
            parent = find(pid)
    return pids or [0]


def tree(process: psutil.Process) -> list[psutil.Process]:
    """A process, and then its descendants."""
    return [process, *descendants(process)] if process.is_running() else []


def descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True) if process.is_running() else []
    return []


def holds_pipe(process: psutil.Process, inodes: set[int], fds: Iterable[str] = ()) -> bool:
    """Whether it has one of these pipes or terminals open: on any descriptor, or one of `fds`."""
    with suppress(OSError):
        for fd in fds or os.listdir(f"/proc/{process.pid}/fd"):
            with suppress(OSError):
                is_stream = _open_file(process, fd).startswith(("pipe:", "/dev/pts/"))
                if is_stream and os.stat(f"/proc/{process.pid}/fd/{fd}").st_ino in inodes:
                    return True
    return False


def status_of_zombie(process: psutil.Process) -> int | None:
    """The exit code, or minus the signal, until its parent has collected it."""
    with suppress(OSError, IndexError, ValueError):
        fields = _stat(process)
        if fields[0] == b"Z" and process.is_running():
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE]))
    return None


def is_shell(process: psutil.Process) -> bool:
    return executable(process) in _SHELLS


def is_python(process: psutil.Process) -> bool:
    return executable(process).startswith("python")


def is_loader_worker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == _LOADER_WORKER
    return False


def is_python_worker(process: psutil.Process) -> bool:
    """A Python that another has forked, or that multiprocessing has spawned."""
    with suppress(psutil.Error, OSError, IndexError, ValueError):
        is_fork = int(_stat(process)[_FLAGS]) & _PF_FORKNOEXEC
        is_spawned = any(word.startswith("from multiprocessing.") for word in process.cmdline())
        return is_python(process) and bool(is_fork or is_spawned)
    return False


def executable(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return Path(process.exe()).name
    return ""


def _stat(process: psutil.Process) -> list[bytes]:
    return Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()


def _has(process: psutil.Process, mask: str, number: int) -> bool:
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_bytes().splitlines():
            if line.startswith(mask.encode()):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def _open_file(process: psutil.Process, fd: str) -> str:
    try:
        return os.readlink(f"/proc/{process.pid}/fd/{fd}")
    except OSError:
        return ""


# JOINED: Tells the user what we have killed.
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


# JOINED: Whether the job is being stopped, and how much time that leaves.
# The clock of files' times, which is up to a tick behind `time.time`.
_CLOCK_REALTIME_COARSE = 5


@dataclass
class Stopping:
    grace: float
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # Set by a second Ctrl-C: wait for nothing any longer.
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    # When the grace ends. And when it began, to compare with the times of files.
    deadline: float = math.inf
    file_time: int = 0
    # For the ranks that handle it. The others get SIGTERM.
    signal: Signals = SIGTERM

    def begin(self) -> None:
        self.deadline = time.monotonic() + self.grace
        self.file_time = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self.begun.set()

    def time_left(self) -> float:
        return self.deadline - time.monotonic()
