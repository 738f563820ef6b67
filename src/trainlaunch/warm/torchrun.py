"""torchrun, imported while the job gets ready, and run when it is told to go."""

import gc
import importlib
import socket
import sys
import time
from types import ModuleType
from typing import Any, NoReturn

from trainlaunch.inrank.as_main import run_as_main
from trainlaunch.warm.link import Link

# A third of torch's import. It is about tensors, and torchrun has none.
_UNUSED = "torch._meta_registrations"
_STORE_PATIENCE, _STORE_INTERVAL = 3.0, 0.03


class _Deferred(ModuleType):
    """Imported after all, should a back end of torch's want something from it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def await_store(argv: list[str]) -> None:
    """On all hosts but the first. If torch finds no store, it sleeps for about a second."""
    options = dict(word.partition("=")[::2] for word in argv)
    deadline = time.monotonic() + _STORE_PATIENCE
    while options["--node-rank"] != "0" and time.monotonic() < deadline:
        try:
            address = options["--master-addr"], int(options["--master-port"])
            socket.create_connection(address, _STORE_PATIENCE).close()
            return
        except OSError:
            time.sleep(_STORE_INTERVAL)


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
    await_store(argv)
    run_as_main(argv[2], argv[1])
