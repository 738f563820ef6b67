"""Chooses who gets a signal, so that it reaches a rank's program once and spares its workers.

Processes are held as `psutil.Process`, which knows when its pid has passed to another.
"""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

import psutil

# These start a program and wait for it, without passing signals on.
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "zsh", "time"}
# In /proc/PID/stat, counted from the state.
_EXIT_CODE = 49


@dataclass
class Targets:
    direct: list[psutil.Process] = field(default_factory=list)
    # Background jobs of a shell with a trap, which is expected to signal them itself.
    delegated: list[psutil.Process] = field(default_factory=list)
    # The programs that the signal goes past, and those of them that are launchers.
    parents: list[psutil.Process] = field(default_factory=list)
    launchers: list[psutil.Process] = field(default_factory=list)
    # One of the direct ones has a handler.
    saves: bool = False

    def add(self, other: "Targets") -> None:
        self.direct += other.direct
        self.delegated += other.delegated
        self.parents += other.parents
        self.launchers += other.launchers
        self.saves |= other.saves


class Role(Enum):
    # Its handler would kill its ranks before they have saved.
    LAUNCHER = auto()
    # It has no handler, and is spared if one of its children has.
    PARENT = auto()
    # It has no handler, and gets the signal as its children do.
    RANK = auto()


@dataclass(frozen=True)
class Passage:
    """The children of a program that is not a shell to which a signal goes on."""

    role: Role
    children: list[psutil.Process]
    # Those that get the signal once their parent has died of it.
    heirs: list[psutil.Process] = field(default_factory=list)


class Guide:
    """What is known of the programs on a signal's way. This one lets it past none."""

    def passage(self, process: psutil.Process) -> Passage | None:
        """None for a program that gets the signal alone."""
        return None

    def is_background(self, process: psutil.Process) -> bool:
        return is_background(process)


def is_background(process: psutil.Process) -> bool:
    """A shell starts its background jobs with SIGQUIT ignored."""
    return ignores(process, signal.SIGQUIT)


def stop_targets(process: psutil.Process | None, guide: Guide) -> Targets:
    with suppress(psutil.Error):
        if process and process.is_running():
            if is_shell(process):
                return _through_shell(process, guide)
            return _through_program(process, guide)
    return Targets()


def _through_program(process: psutil.Process, guide: Guide) -> Targets:
    if not (passage := guide.passage(process)):
        return Targets([process], saves=handles(process, signal.SIGTERM))
    below = Targets()
    for child in passage.children:
        below.add(stop_targets(child, guide))
    if passage.role is Role.LAUNCHER:
        below.add(Targets(parents=[process], launchers=[process]))
    elif passage.role is Role.PARENT and below.saves:
        below.parents.append(process)
    else:
        below.direct.insert(0, process)
        below.delegated += passage.heirs
    return below


def _through_shell(shell: psutil.Process, guide: Guide) -> Targets:
    children, traps, below = shell.children(), handles(shell, signal.SIGTERM), Targets()
    background = list(filter(guide.is_background, children))
    for child in children:
        delegates = traps and child in background
        found = stop_targets(child, Guide() if delegates else guide)
        if child in background and len(background) < len(children) and not found.saves:
            continue  # It is not the program, and may be uploading. It gets the grace.
        below.add(Targets(delegated=found.direct + found.delegated) if delegates else found)
    if not below.saves:
        return replace(below, direct=[shell, *below.direct], saves=traps)
    # The program will save. Spare its shell, and a `tee` that it writes to.
    saving = [
        target
        for target in below.direct
        if handles(target, signal.SIGTERM) or not _reads_from_pipeline(target, shell)
    ]
    return replace(below, direct=[shell, *saving] if has_own_handler(shell) else saving)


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
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] == b"Z" and process.is_running():
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE]))
    return None


def is_shell(process: psutil.Process) -> bool:
    return executable(process) in _SHELLS


def is_python(process: psutil.Process) -> bool:
    return executable(process).startswith("python")


def executable(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return Path(process.exe()).name
    return ""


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
