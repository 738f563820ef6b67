"""Runs a script, or `-m MODULE`, as Python would, and tells the supervisor its exit code.

mpi4py calls MPI_Finalize as Python's last act, and that waits for all other ranks: for ever, if
they wait for this one or are dead. Until then nothing outside can see the code. `-m mpi4py` would
call MPI_Abort instead, which kills ranks that are saving, and does nothing for a code of 0.
"""

import atexit
import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType

ADDRESS_VARIABLE = "_TRAINLAUNCH_FINALIZE"


class _Farewell:
    """Hangs up when it is destroyed."""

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


class _Ending:
    def __init__(self) -> None:
        self.code = 0
        self._pid = os.getpid()
        self._address = os.environ.pop(ADDRESS_VARIABLE)
        # The first to be registered runs last.
        atexit.register(self._announce)

    def _announce(self) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and os.getpid() == self._pid and mpi.Is_initialized() and not mpi.Is_finalized():
            # Python clears `sys` last, so the script's files are closed by the time this goes.
            vars(sys)["_trainlaunch_farewell"] = _Farewell(self._address, self.code)

    def note(self, error: BaseException) -> None:
        code = error.code if isinstance(error, SystemExit) else 1
        self.code = code & 0xFF if isinstance(code, int) else int(code is not None)
        if not isinstance(error, SystemExit):
            self._hook, sys.excepthook = sys.excepthook, self._show

    def _show(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Call the script's excepthook, without our frame. It may choose another exit code."""
        sys.excepthook = self._hook
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        try:
            sys.excepthook(kind, error.with_traceback(trace), trace)
        except SystemExit as choice:
            self.note(choice)
            raise
        # As Python does for a script. The probe learns from it that the hook has returned.
        vars(sys.modules["__main__"]).pop("__file__", None)


def _load(script: str, main: ModuleType) -> CodeType:
    path = os.path.join(os.getcwd(), script)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


if __name__ == "__main__":
    ending = _Ending()
    del sys.argv[0]
    module = sys.argv.pop(1) if sys.argv[0] == "-m" else None
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(sys.argv[0]))
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        if module:
            import runpy

            # What `python -m` itself calls.
            vars(runpy)["_run_module_as_main"](module)
        else:
            exec(_load(sys.argv[0], main), vars(main))
    except BaseException as error:
        ending.note(error)
        raise
    finally:
        del main  # So that the script's objects go when they would under plain Python.
