"""Does what `python SCRIPT` or `python -m MODULE` would, in a Python that is already running.

Run as a program, this file takes the same arguments as Python, and first imports the modules that
the `preload` setting names.
"""

import builtins
import ctypes
import os
import runpy
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

# The variable holds the `preload` setting. Tracebacks show the file's name for those imports.
PRELOAD_VARIABLE, PRELOAD_FILE = "_TRAINLAUNCH_PRELOAD", "<the preload setting>"
# Python would clear our caller's own `__main__` once nothing refers to it.
_replaced: list[ModuleType] = []


def preloads(env: Mapping[str, str]) -> list[str]:
    return env.get(PRELOAD_VARIABLE, "").split()


def cold_command(argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Make the command for a new Python that imports the preloads and then runs `argv`."""
    return [argv[0], __file__, *argv[1:]] if preloads(env) else list(argv)


def module_of(argv: Sequence[str]) -> str | None:
    return argv[2] if argv[1] == "-m" else None


def take_command(argv: list[str]) -> None:
    """Set `sys.argv` as Python would for the command `argv`."""
    sys.orig_argv = argv
    sys.argv = ["-m", *argv[3:]] if module_of(argv) else argv[1:]


def script_folder(module: str | None, script: str) -> str:
    """Return the folder that Python puts first on `sys.path`."""
    return os.getcwd() if module else os.path.dirname(os.path.realpath(script))


def run_as_main(module: str | None, script: str, first: Callable[[], object] = bool) -> NoReturn:
    """Run `module`, or else `script`, and raise the SystemExit that Python would end with.

    `first` is called once the new `__main__` is in place, and before the script is read.
    """
    _replaced.append(sys.modules["__main__"])
    # Only `sys.modules` may hold the module, so that its objects are freed as in a new Python.
    sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # This is multiprocessing's other name for `__main__`.
        sys.modules["__mp_main__"] = sys.modules["__main__"]
    names, path = vars(sys.modules["__main__"]), os.path.join(os.getcwd(), script)
    loader = SourceFileLoader("__main__", path)
    # For a module, runpy corrects these. Libraries take a `__main__` with no file for a notebook.
    names.update(__file__=path, __cached__=None, __loader__=loader)
    names.update(__builtins__=builtins, __annotations__={})
    code = 0
    try:
        first()
        for name in os.environ.pop(PRELOAD_VARIABLE, "").split():
            try:
                exec(compile(f"import {name}", PRELOAD_FILE, "exec"), {"__name__": "__main__"})
            except ImportError as error:
                error.msg = f"{error.msg} (for {name}, which the preload setting names)"
                raise
        if module:
            sys.modules.pop(module, None)  # Otherwise runpy warns that torchrun is already loaded.
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        else:
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)
    except SystemExit:
        raise
    except BaseException as error:
        trace = _below_our_frame(error).__traceback__
        vars(sys).update(last_type=type(error), last_value=error, last_traceback=trace)
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if code:
        _call_excepthook()
    if not module:
        names.pop("__file__", None)
        names.pop("__cached__", None)
    sys.exit(code)


def _call_excepthook() -> None:
    uncaught = sys.last_type, sys.last_value, sys.last_traceback
    try:
        sys.excepthook(*uncaught)  # type: ignore[arg-type]
    except SystemExit:
        # Python exits from inside the call, and so never frees what the traceback holds.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(uncaught))
        raise
    except BaseException as error:
        sys.stderr.write("Error in sys.excepthook:\n")
        sys.__excepthook__(type(error), error, _below_our_frame(error).__traceback__)
        sys.stderr.write("\nOriginal exception was:\n")
        sys.__excepthook__(*uncaught)  # type: ignore[arg-type]


def _below_our_frame(error: BaseException) -> BaseException:
    return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)


if __name__ == "__main__":
    command = [sys.executable, *sys.argv[1:]]
    take_command(command)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = script_folder(module_of(command), command[1])
    run_as_main(module_of(command), command[1])
