"""Runs this program again in a PID namespace with its own /tmp, and caps on memory and processes.

The process that was started stays as the front, and passes on signals and the exit code. Its child,
the warden, is outside the caps and the front's session, so it can clear up after any kill. Under
the warden are unshare, init.py and the program.
"""

import ctypes
import os
import shlex
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from harness import cgroup, needs, scratch, shell

MARK = "TEST_SANDBOX"  # Set inside, to a description.
_NO_NAMESPACES = "no namespaces"
_UNSHARE = ("unshare", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc")
_PASSED_ON = {
    signal.SIGINT: signal.SIGINT,
    signal.SIGTSTP: signal.SIGSTOP,
    signal.SIGCONT: signal.SIGCONT,
}
_PR_SET_CHILD_SUBREAPER = 36


def enter(keep="trainlaunch-*"):
    """Return only inside. If the program fails, what matches `keep` in /tmp goes to .failed/."""
    if MARK in os.environ:
        return
    lifeline, held = os.pipe()
    if (warden := os.fork()) == 0:
        try:
            os.close(held)
            os.setsid()
            os._exit(_guard([sys.executable, *sys.orig_argv[1:]], keep, lifeline))
        finally:
            with suppress(OSError):
                traceback.print_exc()
            os._exit(1)

    def pass_on(number, _):
        os.kill(warden, number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    os._exit(_code(os.waitpid(warden, 0)[1]))


def has_namespaces():
    """Without them, the warden alone ends what the program leaves running."""
    return not os.environ[MARK].startswith(_NO_NAMESPACES)


def _code(status):
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _guard(command, keep, lifeline):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    scratch.sweep()
    memory = os.environ.get("TEST_MAX_MEMORY", f"{psutil.virtual_memory().total * 3 // 4 >> 20}M")
    # Threads count too, and torch starts some for each core.
    most = min(1024 * (os.cpu_count() + 2), int(Path("/proc/sys/kernel/pid_max").read_text()) // 2)
    processes = os.environ.get("TEST_MAX_PROCESSES", most)
    with ExitStack() as stack:
        group = stack.enter_context(closing(cgroup.Group(memory, processes)))
        folder = stack.enter_context(closing(scratch.Scratch(group.folders.values())))
        caps = [
            f"at most {memory} of memory" if group.caps_memory else "no cap on memory",
            f"at most {processes} processes" if group.caps_processes else "no cap on processes",
        ]
        try:
            code = _run(*_wrap(command, group, folder, ", ".join(caps)), lifeline)
        finally:
            _end_orphans()
        folder.deliver(command)
        if code:
            with suppress(OSError):  # The checkout may be read-only, or stderr's reader gone.
                folder.keep(keep)
    return code


def _wrap(command, group, folder, caps):
    env = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}
    unshare = _UNSHARE if os.geteuid() == 0 else (*_UNSHARE, "--map-root-user")
    if needs.works(*unshare, "true"):
        env |= {"TMPDIR": "/tmp", MARK: f"its own namespaces, {caps}"}
        steps = [
            *folder.mounts(command, env),
            "mount -t tmpfs tmpfs /dev/shm",
            f"cd {shlex.quote(os.getcwd())}",
        ]
        init = [sys.executable, "-I", "-S", Path(__file__).with_name("init.py")]
        command = [*unshare, *shell.after(steps, [*init, *command])]
    else:
        env |= {"TMPDIR": str(folder.tmp), MARK: f"{_NO_NAMESPACES}, {caps}"}
    steps = [
        group.join,
        # If the whole machine runs short of memory, the kernel takes ours first.
        "echo 500 2> /dev/null > /proc/self/oom_score_adj || :",
    ]
    return shell.after(steps, ["setpriv", "--pdeathsig", "KILL", *command]), env


def _run(argv, env, lifeline):
    child = psutil.Popen(argv, env=env, start_new_session=True)

    def pass_on(number, _):
        with suppress(ProcessLookupError):
            os.killpg(child.pid, _PASSED_ON[number])

    def end_with_the_front():
        os.read(lifeline, 1)
        with suppress(psutil.NoSuchProcess):
            child.kill()

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    threading.Thread(target=end_with_the_front, daemon=True).start()
    while (ended := os.wait())[0] != child.pid:
        pass
    return _code(ended[1])


def _end_orphans():
    """They come to the warden. PID 1 can be reaped only once its namespace is empty."""
    for number in _PASSED_ON:
        signal.signal(number, signal.SIG_IGN)
    while orphans := psutil.Process().children():
        for orphan in orphans:
            orphan.kill()
        os.wait()
