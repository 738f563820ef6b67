"""torchrun, imported while the job gets ready, and run when it is told to go."""

import gc
import importlib
import os
import socket
import sys
import time
from types import ModuleType
from typing import NoReturn

from trainlaunch.inrank.as_main import run_as_main
from trainlaunch.warm.link import Link

# A third of torch's import. It is about tensors, and torchrun has none.
UNUSED = "torch._meta_registrations"
_STORE_PATIENCE, _STORE_INTERVAL = 3.0, 0.03


def await_first_host(argv: list[str]) -> None:
    options = dict(word.partition("=")[::2] for word in argv)
    if options["--node-rank"] != "0":
        await_store(options["--master-addr"], int(options["--master-port"]))


def await_store(address: str, port: int) -> None:
    """If torch finds no store, it sleeps for about a second."""
    deadline = time.monotonic() + _STORE_PATIENCE
    while time.monotonic() < deadline:
        try:
            socket.create_connection((address, port), _STORE_PATIENCE).close()
            return
        except OSError:
            time.sleep(_STORE_INTERVAL)


def main() -> NoReturn:
    link = Link()
    sys.orig_argv = argv = link.order["argv"]
    sys.argv = ["-m", *argv[3:]]
    sys.modules[UNUSED] = ModuleType(UNUSED)
    sys.meta_path.insert(0, link)
    gc.disable()  # As in the template.
    try:
        importlib.import_module(argv[2])
    except Exception:
        # A back end of torch's may need what we left out, or an install may yet bring torch.
        link.wait_for_go()
        os.execv(argv[0], argv)
    link.wait_for_go()
    gc.freeze()
    gc.enable()
    sys.meta_path.remove(link)
    await_first_host(argv)
    run_as_main(argv[2], argv[1])
