"""Sends signals, and reads from /proc what a process is and which signals it handles.

Processes are held as `psutil.Process`, which knows when its pid has passed to another.
"""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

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


def family(process: psutil.Process) -> list[psutil.Process]:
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
