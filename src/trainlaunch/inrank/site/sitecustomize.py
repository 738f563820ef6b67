"""Python imports this at start-up when its folder is on the path: by PYTHONPATH, or by
`trainlaunch.pth`. It starts the scout, takes itself off the path, and hands over to the image's own
`sitecustomize`.

A shell entry point may start any Python 3, so this file keeps to old syntax.
"""

import os
import sys
from _frozen_importlib_external import SourceFileLoader


def _start() -> None:
    here = os.path.dirname(__file__)
    # With the slash, it is the entry of `trainlaunch.pth`.
    has_pth = here + "/" in sys.path
    sys.path[:] = [entry for entry in sys.path if entry not in (here, here + "/")]
    # A file of the runner's, which fits a library to the job.
    adapter = os.environ.pop("_TRAINLAUNCH_ADAPTER", None)

    def load(name: str) -> object:
        return _load(os.path.join(os.path.dirname(here), name + ".py"))

    if adapter:
        _load(adapter).attach(load("import_hook").after_import)  # type: ignore[attr-defined]
    if "_trainlaunch_probe" in os.environ:
        load("scout").start(load, has_pth=has_pth)  # type: ignore[attr-defined]


def _load(path: str) -> object:
    name = "_trainlaunch_" + os.path.basename(path)[: -len(".py")]
    if name not in sys.modules:
        module = type(sys)(name)
        module.__file__ = path
        SourceFileLoader(name, path).exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


try:
    _start()
except Exception as error:
    sys.stderr.write(f"trainlaunch: failures will be explained in less detail: {error!r}\n")

del sys.modules["sitecustomize"]
# Where there is no other, `site` expects the ImportError.
__import__("sitecustomize")
