"""Does what `python SCRIPT` or `python -m MODULE` would, in a Python that is already running."""

import builtins
import ctypes
import os
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

# Python would clear our caller's own `__main__` once nothing refers to it.
_replaced: list[ModuleType] = []


def script_folder(module: str | None, script: str) -> str:
    """What Python puts first on `sys.path`."""
    return os.getcwd() if module else os.path.dirname(os.path.realpath(script))


def run_as_main(module: str | None, script: str) -> NoReturn:
    """Run `module`, or else `script`, and raise the SystemExit that Python would end with."""
    _replaced.append(sys.modules["__main__"])
    # Only `sys.modules` may hold the module, for its objects to go as they would in a new Python.
    sys.modules["__main__"] = ModuleType("__main__")
    names = vars(sys.modules["__main__"])
    names.update(__builtins__=builtins, __annotations__={})
    code = 0
    try:
        if module:
            sys.modules.pop(module, None)  # Else runpy warns that torchrun is already loaded.
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), script)
            loader = SourceFileLoader("__main__", path)
            names.update(__file__=path, __cached__=None, __loader__=loader)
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
