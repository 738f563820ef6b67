"""Python imports this at start-up when its folder is on PYTHONPATH. It loads the probe, takes
itself off the path, and hands over to the image's own `sitecustomize`.

A shell entry point may start any Python 3, so this file keeps to old syntax.
"""

import os
import sys
from types import ModuleType


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != here)
    order = os.environ.pop("_TRAINLAUNCH_PROBE", None)
    xla = os.environ.pop("_TRAINLAUNCH_XLA", None)
    if xla:
        _load(here, "xla").attach(xla)
    if order:
        _load(here, "probe").attach(order, lambda file: _load(here, file))


def _load(here: str, file: str) -> ModuleType:
    from importlib.machinery import SourceFileLoader

    name = "_trainlaunch_" + file
    module = ModuleType(name)
    module.__file__ = os.path.join(os.path.dirname(here), file + ".py")
    SourceFileLoader(name, module.__file__).exec_module(module)
    sys.modules[name] = module
    return module


try:
    _start()
except Exception as error:
    sys.stderr.write(f"trainlaunch: failures will be explained in less detail: {error!r}\n")

del sys.modules["sitecustomize"]
# Where there is no other, `site` expects the ImportError.
__import__("sitecustomize")
