"""Chooses who gets a signal, so that it reaches a rank's program once and spares its workers.

Processes are held as `psutil.Process`, which knows when its pid has passed to another.
"""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

# These start a program and wait for it, without passing signals on.
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "zsh", "time"}


@dataclass
class Targets:
    direct: list[psutil.Process] = field(default_factory=list)
    # Background jobs of a shell with a trap, which is expected to signal them itself.
    delegated: list[psutil.Process] = field(default_factory=list)


def stop_targets(process: psutil.Process | None) -> Targets:
    with suppress(psutil.Error):
        if process and process.is_running():
            return _stop_targets(process)
    return Targets()


def _stop_targets(process: psutil.Process) -> Targets:
    children = process.children() if _is_shell(process) else []
    traps = handles(process, signal.SIGTERM)
    below = Targets()
    # A shell starts its background jobs with SIGQUIT ignored.
    background = [child for child in children if _has(child, "SigIgn", signal.SIGQUIT)]
    for child in children:
        with suppress(psutil.Error):
            found = _stop_targets(child)
            listens = any(handles(target, signal.SIGTERM) for target in found.direct)
            if child in background and len(background) < len(children) and not listens:
                continue  # It is not the program, and may be uploading. It gets the grace.
            (below.delegated if traps and child in background else below.direct).extend(
                found.direct
            )
            below.delegated.extend(found.delegated)
    if not any(handles(target, signal.SIGTERM) for target in below.direct):
        return Targets([process, *below.direct], below.delegated)
    # The program will save. Spare its shell, and a `tee` that it writes to.
    saving = [
        target
        for target in below.direct
        if handles(target, signal.SIGTERM) or not _reads_from_pipeline(target, process)
    ]
    # Bash catches this one only for an EXIT trap, and would then leave at once.
    has_term_trap = traps and not handles(process, signal.SIGVTALRM)
    return Targets([process, *saving] if has_term_trap else saving, below.delegated)


def forward(process: psutil.Process, number: int) -> int:
    """Pass a signal to the first handlers of it, and count them. It would kill any other."""
    with suppress(psutil.Error):
        shell = _is_shell(process)
        exit_trap_only = shell and handles(process, signal.SIGVTALRM)
        if handles(process, number) and not exit_trap_only:
            process.send_signal(number)
            return 1
        if shell:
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


def find(pid: int, parent: int | None = None) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process if parent in (None, process.ppid()) else None
    return None


def family(process: psutil.Process) -> list[psutil.Process]:
    """A process, and then its descendants."""
    return [process, *descendants(process)] if process.is_running() else []


def descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True) if process.is_running() else []
    return []


def holds_pipe(process: psutil.Process, inodes: set[int], fds: Iterable[str] = ()) -> bool:
    """Whether it has one of these pipes open: on any descriptor, or on one of `fds`."""
    with suppress(OSError):
        files = {_open_file(process, fd) for fd in fds or os.listdir(f"/proc/{process.pid}/fd")}
        return bool(files & {f"pipe:[{inode}]" for inode in inodes})
    return False


def _is_shell(process: psutil.Process) -> bool:
    try:
        return Path(process.exe()).name in _SHELLS
    except psutil.AccessDenied:
        return False


def _has(process: psutil.Process, mask: str, number: int) -> bool:
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_bytes().splitlines():
            if line.startswith(mask.encode()):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def _reads_from_pipeline(process: psutil.Process, shell: psutil.Process) -> bool:
    source = _open_file(process, "0")
    return source.startswith("pipe:") and source != _open_file(shell, "0")


def _open_file(process: psutil.Process, fd: str) -> str:
    try:
        return os.readlink(f"/proc/{process.pid}/fd/{fd}")
    except OSError:
        return ""
