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
    config = os.environ.pop("_TRAINLAUNCH_PROBE", None)
    # A file of the runner's, which fits a library to the job.
    adapter = os.environ.pop("_TRAINLAUNCH_ADAPTER", None)

    def load(name: str) -> ModuleType:
        return _load(os.path.join(os.path.dirname(here), name + ".py"))

    if adapter:
        _load(adapter).attach(load("import_hook").after_import)
    if config:
        load("probe").attach(config, load)


def _load(path: str) -> ModuleType:
    from importlib.machinery import SourceFileLoader

    name = "_trainlaunch_" + os.path.basename(path)[: -len(".py")]
    module = ModuleType(name)
    module.__file__ = path
    SourceFileLoader(name, path).exec_module(module)
    sys.modules[name] = module
    return module


try:
    _start()
except Exception as error:
    sys.stderr.write(f"trainlaunch: failures will be explained in less detail: {error!r}\n")

del sys.modules["sitecustomize"]
# Where there is no other, `site` expects the ImportError.
__import__("sitecustomize")
