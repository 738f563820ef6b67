"""The keeper, which starts one process for the supervisor and outlives it.

A launcher (torchrun, mpirun) starts a keeper in place of the script, so the launcher never signals
the script and never sees it end. The keeper adopts the script's orphans and reports every exit.
When the supervisor closes the connection or dies, the keeper kills every process that is left,
except those that it was told to spare.

It runs as `python -I -S keeper.py [HOST | --setsid]`, so keep it small and to the standard library.
"""

import ctypes
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

COMMAND = (sys.executable, "-I", "-S", __file__)
ADDRESS_VARIABLE = "_TRAINLAUNCH_SUPERVISOR"
# This variable marks a keeper that was forked from the fork server.
WARM_VARIABLE = "_TRAINLAUNCH_WARM"
# This argument has the keeper start a session. In conda's builds of Python, `posix_spawn` cannot.
SETSID = "--setsid"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

Spawn = Callable[[list[str], dict[str, str], list[int]], int]


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent(parent: int, number: int) -> None:
    """Have the kernel send us signal `number` when `parent` dies, even if it has died already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def reap() -> list[tuple[int, int]]:
    """Collect the children that have ended, as (pid, exit code or minus the signal)."""
    ended = []
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def _kill_children(spared: list[int]) -> bool:
    """Kill our children, and say whether there were any. We then adopt their children in turn."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    killed = False
    for name in set(filter(str.isdigit, os.listdir("/proc"))) - set(map(str, spared)):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(name), signal.SIGKILL)
                killed = True
    return killed


def _new_group() -> int:
    """Make a process group for a child to join. The group lasts until its founder is reaped.

    In our own group, the child would get a launcher's signals. As the leader of a group, it could
    not call `setsid`.
    """
    founder = os.posix_spawn(sys.executable, [sys.executable, "-ISc", ""], {}, setpgroup=0)
    os.kill(founder, signal.SIGKILL)
    return founder


def spawn(argv: list[str], env: dict[str, str], streams: list[int]) -> int:
    os.environ["PATH"] = env.get("PATH", os.defpath)
    return os.posix_spawnp(
        argv[0],
        argv,
        env,
        file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)],
        setpgroup=_new_group(),
        setsigmask=(),
        setsigdef=_SIGNALS,
    )


def keep(address: str, start: Spawn = spawn) -> None:
    """Connect to the supervisor, start the command that it sends, and report until it hangs up."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _SIGNALS - {signal.SIGCHLD})
    adopt_orphans()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    link = socket.socket(socket.AF_UNIX)
    link.connect(f"\0{address}")

    def tell(**message: object) -> None:
        link.sendall(json.dumps(message).encode() + b"\n")

    spared: list[int] = []
    with suppress(ConnectionError):
        tell(env=dict(os.environ))
        _, streams, _, _ = socket.recv_fds(link, 1, 3)
        if not streams:
            return
        with link.makefile("rb") as lines:
            command = json.loads(lines.readline())
        for fd in streams:
            os.set_inheritable(fd, False)
        try:
            os.chdir(command["cwd"])
            pid = start(command["argv"], command["env"], streams)
        except OSError as error:
            tell(error=error.strerror, folder_is_at_fault=error.filename == command["cwd"])
        else:
            tell(pid=pid)
        for fd in streams:
            os.close(fd)
        while select.select([link.fileno(), woken], [], [])[0] == [woken]:
            os.read(woken, 4096)
            for pid, status in reap():
                tell(reaped=pid, status=status)
        with link.makefile("rb") as lines:
            spared = list(map(int, lines.read().split()))
    while _kill_children(spared):
        os.wait()
        reap()


if __name__ == "__main__":
    supervisor = os.environ[ADDRESS_VARIABLE]
    if sys.argv[1:] == [SETSID]:
        os.setsid()
    elif len(sys.argv) > 1:  # One mpirun serves all the hosts of a local run.
        supervisor = f"{supervisor.rpartition('/')[0]}/{sys.argv[1]}"
    keep(supervisor)
