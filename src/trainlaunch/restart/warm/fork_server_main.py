"""The child's side of the fork server, which imports torch once for all ranks.

It always has one fork of itself waiting to be the next keeper. Where a plain keeper would start a
new Python, this one forks again, and its child becomes the script.
"""

import gc
import importlib
import os
import signal
import sys
from functools import partial

from trainlaunch.probe import as_main, bootstrap
from trainlaunch.probe.keeper import ADDRESS_VARIABLE, WARM_VARIABLE, keep
from trainlaunch.restart.warm.opening import enter_code, opening_imports
from trainlaunch.restart.warm.torchrun import await_first_host


class _Forked(BaseException):
    """Raised in the new child, to unwind the server's and the keeper's frames."""

    def __init__(self, argv: list[str], env: dict[str, str]) -> None:
        self.argv, self.env = argv, env


def main() -> None:
    try:
        _serve()
    except _Forked as child:
        command = child.argv, child.env
    _run_command(*command)


def _serve() -> None:
    gc.disable()  # An import makes little garbage, and looking for it costs a tenth of the time.
    importlib.import_module("torch.distributed.run")
    if sys.modules["torch"].cuda.is_initialized():
        sys.exit("Importing torch has started CUDA, which does not survive a fork.")
    # The collector writes to every object that it looks at, which would unshare their pages.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.environ[WARM_VARIABLE] = "1"
    while True:
        spare, taken = os.pipe()
        if os.fork() == 0:
            os.close(spare)
            keep(os.environ[ADDRESS_VARIABLE], partial(_fork, taken))
            os._exit(0)
        os.close(taken)
        os.read(spare, 1)
        os.close(spare)


def _fork(taken: int, argv: list[str], env: dict[str, str], streams: list[int]) -> int:
    os.close(taken)
    # The child gets a process group of its own, which it does not lead. `keeper._new_group` says
    # why.
    home = os.getpgrp()
    os.setpgrp()
    if pid := os.fork():
        os.setpgid(0, home)
        return pid
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    raise _Forked(argv, env)


def _run_command(argv: list[str], env: dict[str, str]) -> None:
    """Make this fork into what `python SCRIPT` or `python -m MODULE` would be."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    as_main.take_command(argv)
    os.environ.clear()
    os.environ.update(env)
    # Only a rank has a probe. The other kind of child is torchrun.
    if bootstrap.VARIABLE not in env:
        await_first_host(argv)
    elif why := enter_code(argv) or _why_torch_is_not_first(argv):
        if env.get("LOCAL_RANK") == env.get("TORCHELASTIC_RESTART_COUNT") == "0":
            os.write(2, os.fsencode(f"trainlaunch: Starting cold: {why}.\n"))
        os.execve(argv[0], as_main.cold_command(argv, env), env)
    else:
        _reseed()
        bootstrap.start(has_pth=bootstrap.is_pth_installed())
    as_main.run_as_main(as_main.module_of(argv), argv[1])


def _why_torch_is_not_first(argv: list[str]) -> str | None:
    """Say why the script can't run in a fork, which has imported torch before all else.

    Only the standard library, and what torch imports anyway, may come before the script's torch.
    """

    def is_new(module: str, _: str = "") -> bool:
        package = module.partition(".")[0]
        return package not in sys.modules and package not in sys.stdlib_module_names

    preload = as_main.preloads(os.environ)
    for one in opening_imports(argv, os.getcwd(), preload, sys.path, follows=is_new):
        if one.package == "torch":
            return None
        if is_new(one.module):
            break
    return "the script runs other code before it imports torch"


def _reseed() -> None:
    """Give this fork its own seeds. Python's `random` does that by itself."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
