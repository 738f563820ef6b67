"""torchrun, imported while the job gets ready, and run when it is told to go."""

import gc
import importlib
import sys
from types import ModuleType
from typing import Any, NoReturn

from trainlaunch.inrank.as_main import run_as_main
from trainlaunch.warm.link import Link

# A third of torch's import. It is about tensors, and torchrun has none.
_UNUSED = "torch._meta_registrations"


class _Deferred(ModuleType):
    """Imported after all, should a back end of torch's want something from it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def main() -> NoReturn:
    link = Link()
    sys.orig_argv = argv = link.order["argv"]
    sys.argv = ["-m", *argv[3:]]
    sys.modules[_UNUSED] = _Deferred(_UNUSED)
    sys.meta_path.insert(0, link)
    gc.disable()  # As in the template.
    try:
        importlib.import_module(argv[2])
    finally:
        # An error waits too: an install may yet bring what is missing, and end this process.
        link.wait_for_go()
    gc.freeze()
    gc.enable()
    sys.meta_path.remove(link)
    run_as_main(argv[2], argv[1])
