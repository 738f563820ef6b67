"""Runs a script, or `-m MODULE`, as Python would, and tells the supervisor its exit code.

mpi4py calls MPI_Finalize as Python exits. That call waits for all other ranks, and never returns if
they are dead or are waiting for this rank. Meanwhile no other process can see the exit code.
`python -m mpi4py` would call MPI_Abort instead, but that kills ranks that are saving, and does
nothing for a code of 0.
"""

import atexit
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType

ADDRESS_VARIABLE = "_TRAINLAUNCH_FINALIZE"


class _ExitReport:
    """Sends the exit code, and closes the socket when destroyed. The supervisor acts only then."""

    _link: int | None = None

    def __init__(self, address: str, code: int) -> None:
        import socket

        with socket.socket(socket.AF_UNIX) as link:
            link.connect(f"\0{address}")
            link.sendall(b"%d" % code)
            self._link = link.detach()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._link is not None:
            close(self._link)


class _ExitWatch:
    """Reports `code` as Python exits, if MPI_Finalize is still to come."""

    def __init__(self) -> None:
        self.code = 0
        self._pid = os.getpid()
        self._address = os.environ.pop(ADDRESS_VARIABLE)
        # The exit handler that is registered first runs last.
        atexit.register(self._announce)

    def _announce(self) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and os.getpid() == self._pid and mpi.Is_initialized() and not mpi.Is_finalized():
            # Python clears `sys` last, so the script's files are closed before the report is
            # destroyed.
            vars(sys)["_trainlaunch_exit_report"] = _ExitReport(self._address, self.code)


def _load_as_main() -> ModuleType:
    """Load `as_main.py` by path, since the code folder may hold a `trainlaunch` of its own."""
    path = os.path.normpath(os.path.join(__file__, "../../../probe/as_main.py"))
    module = ModuleType("_trainlaunch_as_main")
    SourceFileLoader(module.__name__, path).exec_module(module)
    return module


if __name__ == "__main__":
    watch, as_main = _ExitWatch(), _load_as_main()
    del sys.argv[0]
    module = sys.argv.pop(1) if sys.argv[0] == "-m" else None
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = as_main.script_folder(module, sys.argv[0])
    try:
        as_main.run_as_main(module, sys.argv[0])
    except SystemExit as end:
        watch.code = end.code & 0xFF if isinstance(end.code, int) else int(end.code is not None)
        raise
