"""Sets up a supervisor's process before anything else is loaded, so it imports nothing slow."""

import os
import signal
import sys

from trainlaunch import start

SELF = start.command("trainlaunch.cli")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
# Only an unpacked bundle has this folder, with the packages that an image may lack.
CARRIED = os.path.join(os.path.dirname(__file__), "_carried")

if sys.platform != "win32":  # `report` also runs on Windows, which lacks these signals.
    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
    # This signal has the launcher of `trainlaunch torchrun` finish its logs and exit. No scheduler
    # sends it.
    FINISH_SIGNAL = signal.SIGURG


def is_bundled() -> bool:
    return os.path.isdir(CARRIED)


def use_carried_packages() -> None:
    if is_bundled():
        sys.path.insert(0, CARRIED)


def prefer_standard_library() -> None:
    """Put the standard library first, so that a user's `secrets.py` can't shadow it for us."""
    home = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda entry: not (entry == home or entry.endswith("lib-dynload")))


def leave_ascii() -> None:
    """In an ASCII locale, start again in UTF-8 mode. The script's locale is not affected."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *SELF[1:], *sys.argv[1:]])


def hold_signals() -> None:
    """Keep signals pending until we can act on them. As PID 1, we would otherwise lose them."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS + FORWARDED_SIGNALS)


def is_under_nohup(number: int) -> bool:
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
