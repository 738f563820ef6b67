"""Imports torch once, and keeps one fork of itself waiting to be the next rank's keeper.

Such a keeper forks again where another would start a new Python. That child climbs out of our
stack and becomes the script.
"""

import gc
import importlib
import os
import signal
import sys
from functools import partial

from trainlaunch.probe.keeper import ADDRESS_VARIABLE, WARM_VARIABLE, keep
from trainlaunch.restart.warm import forked


class _Forked(BaseException):
    def __init__(self, argv: list[str], env: dict[str, str]) -> None:
        self.argv, self.env = argv, env


def _fork(taken: int, argv: list[str], env: dict[str, str], streams: list[int]) -> int:
    os.close(taken)
    # The child gets a process group of its own, which it does not lead: see `keeper._new_group`.
    home = os.getpgrp()
    os.setpgrp()
    if pid := os.fork():
        os.setpgid(0, home)
        return pid
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    raise _Forked(argv, env)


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


def main() -> None:
    try:
        _serve()
    except _Forked as child:
        command = child.argv, child.env
    forked.become(*command)
