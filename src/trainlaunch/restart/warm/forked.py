"""Makes a fork of the fork server into what `python SCRIPT` or `python -m MODULE` would be."""

import os
import signal
import sys

from trainlaunch.probe import as_main, bootstrap
from trainlaunch.restart.warm.opening import opening_imports
from trainlaunch.restart.warm.rank import enter_code, start_probe
from trainlaunch.restart.warm.torchrun import await_first_host


def become(argv: list[str], env: dict[str, str]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    as_main.take_command(argv)
    os.environ.clear()
    os.environ.update(env)
    # Only a rank has a probe. The other kind of child is torchrun.
    if bootstrap.VARIABLE not in env:
        await_first_host(argv)
    elif why := enter_code(argv) or _what_precedes_torch(argv):
        if env.get("LOCAL_RANK") == env.get("TORCHELASTIC_RESTART_COUNT") == "0":
            os.write(2, os.fsencode(f"trainlaunch: Starting cold: {why}.\n"))
        os.execve(argv[0], as_main.cold_command(argv, env), env)
    else:
        _reseed()
        start_probe()
    as_main.run_as_main(as_main.module_of(argv), argv[1])


def _what_precedes_torch(argv: list[str]) -> str | None:
    """A fork has imported torch before all else, so the script must do the same.

    The standard library, and what torch imports anyway, may come first.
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
    """Python's `random` does this by itself after a fork."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
