"""What it takes to signal processes: their kinds and handlers, a stop's deadline, a log of kills.

Processes are held as `psutil.Process`, which notices when its pid has been reused, so a signal
never reaches a stranger. The helpers here do not raise if a process has already ended.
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
from trainlaunch.hardware.counters import OpenFile, stat_fields
from trainlaunch.job.secrets import MASKED, Redactor

log = logging.getLogger("trainlaunch")

# These programs start a child and wait for it, without passing signals on.
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "zsh", "time"}
# torch gives this name to its data-loader workers.
_LOADER_WORKER = "pt_data_worker"
# The positions of two fields in `stat_fields`. psutil gives neither.
_FLAGS, _EXIT_CODE = 6, 49
_PF_FORKNOEXEC = 0x40
# Files get their times from this clock, which can be one tick behind `time.time`.
_CLOCK_REALTIME_COARSE = 5
# A line in the log has at most this many characters of a command, and of a list of files.
_LONGEST_COMMAND, _LONGEST_FILE_LIST = 120, 400


@dataclass
class Stopping:
    """Whether the job has been asked to stop, and how much of `stop_grace` is left."""

    grace: float
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # A second Ctrl-C sets this, and then nothing is waited for any longer.
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    # When the grace ends, on the monotonic clock.
    deadline: float = math.inf
    # When the stop began, in nanoseconds that can be compared with the times of files.
    file_time: int = 0
    # The ranks that handle this signal get it. The others get SIGTERM.
    signal: Signals = SIGTERM

    def begin(self) -> None:
        self.deadline = time.monotonic() + self.grace
        self.file_time = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self.begun.set()

    def time_left(self) -> float:
        return self.deadline - time.monotonic()


class KillLog:
    """Logs each process that this host kills, and keeps `notes` for the failure reason."""

    def __init__(self, host: str, redact: Redactor) -> None:
        self.notes: list[str] = []
        self._host = host
        self._redact = redact

    def name(self, process: psutil.Process) -> str:
        """The process's command line, without secrets, and its pid."""
        command = "a process"
        with suppress(psutil.Error):
            command = " ".join(shlex.join(self._redact.arguments(process.cmdline())).split())
        return f"{clip(command, _LONGEST_COMMAND)} (pid {process.pid})"

    def note(self, who: str, why: str, files: Sequence[OpenFile], *, routine: bool = False) -> None:
        """Log a kill. A `routine` one interrupts no useful work, and stays out of the reason."""
        note = f"{who} on {self._host}: {why}"
        # A file that is appended to is a log, which is usable however short it is.
        if paths := sorted({file.path for file in files if not file.appends}):
            names = clip(self._redact(name_hosts(paths, most=5)), _LONGEST_FILE_LIST)
            note += f". Open for writing, and perhaps incomplete: {names}"
        log.log(logging.INFO if routine else logging.WARNING, "Killing: %s.", note, extra=MASKED)
        if not routine:
            # The reason has room for few notes, so kills that may have cost a file come first.
            self.notes.insert(0 if paths else len(self.notes), note)


def is_background(process: psutil.Process) -> bool:
    """Whether a shell started the process with `&`. Such a job begins with SIGQUIT ignored."""
    return ignores(process, signal.SIGQUIT)


def has_own_handler(process: psutil.Process, number: int = signal.SIGTERM) -> bool:
    """Whether the process has a handler that was installed for this very signal.

    For an EXIT trap, bash catches every signal and then exits at once. We recognise that case by
    SIGVTALRM, which no script traps on purpose.
    """
    exit_trap_only = is_shell(process) and handles(process, signal.SIGVTALRM)
    return handles(process, number) and not exit_trap_only


def forward(process: psutil.Process, number: int) -> int:
    """Send a signal to the process if it has a handler, or else to such programs below a shell.

    Return how many got it. The signal would kill a process that has no handler.
    """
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
    """The process with this pid, if it exists and, where `parent` is given, is that one's child."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process if parent in (None, process.ppid()) else None
    return None


def ancestors(process: psutil.Process) -> list[int]:
    """The pids from the process's parent upwards. The list is [0] if no parent can be read."""
    pids: list[int] = []
    parent: psutil.Process | None = process
    with suppress(psutil.Error):
        while parent and (pid := parent.ppid()):
            pids.append(pid)
            parent = find(pid)
    return pids or [0]


def tree(process: psutil.Process) -> list[psutil.Process]:
    """The process followed by its descendants, or nothing if it has ended."""
    return [process, *descendants(process)] if process.is_running() else []


def descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True) if process.is_running() else []
    return []


def holds_pipe(process: psutil.Process, inodes: set[int], fds: Iterable[str] = ()) -> bool:
    """Whether the process has one of these pipes or terminals open, on one of `fds` if given."""
    with suppress(OSError):
        for fd in fds or os.listdir(f"/proc/{process.pid}/fd"):
            with suppress(OSError):
                descriptor = f"/proc/{process.pid}/fd/{fd}"
                # The name is checked first, because `stat` on a file can block on its disk.
                is_stream = os.readlink(descriptor).startswith(("pipe:", "/dev/pts/"))
                if is_stream and os.stat(descriptor).st_ino in inodes:
                    return True
    return False


def has_loaded(process: psutil.Process, library: str) -> bool:
    """Whether the process has mapped a file with `library` in its path.

    psutil's `memory_maps` reads `smaps`, which makes the kernel walk all of a rank's pages.
    """
    with suppress(OSError):
        return library.encode() in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def status_of_zombie(process: psutil.Process) -> int | None:
    """The exit code, or minus the signal, of a process that has ended and is not yet reaped."""
    with suppress(OSError, IndexError, ValueError):
        fields = stat_fields(process.pid)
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
    """Whether the process is a Python that another has forked, or multiprocessing has spawned."""
    with suppress(psutil.Error, OSError, IndexError, ValueError):
        is_fork = int(stat_fields(process.pid)[_FLAGS]) & _PF_FORKNOEXEC
        is_spawned = any(word.startswith("from multiprocessing.") for word in process.cmdline())
        return is_python(process) and bool(is_fork or is_spawned)
    return False


def executable(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return Path(process.exe()).name
    return ""


def _has(process: psutil.Process, mask: str, number: int) -> bool:
    """Whether a signal is in one of the masks in /proc/PID/status, which psutil does not give."""
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_bytes().splitlines():
            if line.startswith(mask.encode()):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False
