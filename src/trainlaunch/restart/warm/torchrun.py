"""The child's side of the early launcher: it imports torchrun, and runs it when told to go."""

import gc
import importlib
import logging
import os
import socket
import sys
import time
from types import ModuleType
from typing import Any, NoReturn

from trainlaunch.probe.as_main import run_as_main
from trainlaunch.restart.warm.link import StandbyLink

# This module takes a third of torch's import. It is about tensors, and torchrun has none.
_UNUSED = "torch._meta_registrations"
_STORE_PATIENCE, _STORE_INTERVAL = 3.0, 0.03


def main() -> NoReturn:
    link = StandbyLink()
    sys.orig_argv = argv = link.order["argv"]
    sys.argv = ["-m", *argv[3:]]
    leave_out_tensors()
    sys.meta_path.insert(0, link)
    gc.disable()  # An import makes little garbage, and looking for it takes time.
    try:
        importlib.import_module(argv[2])
    except Exception:
        # One of torch's back ends may need what we left out, or torch may not be installed yet.
        link.wait_for_go()
        os.execv(argv[0], argv)
    link.wait_for_go()
    gc.freeze()
    gc.enable()
    sys.meta_path.remove(link)
    await_first_host(argv)
    run_as_main(argv[2], argv[1])


def leave_out_tensors() -> None:
    """Make torch quicker to import, for a process that has no tensors. Call this first."""
    sys.modules[_UNUSED] = ModuleType(_UNUSED)
    logging.setLogRecordFactory(_formatted_record)


def await_first_host(argv: list[str]) -> None:
    options = dict(word.partition("=")[::2] for word in argv)
    if options["--node-rank"] != "0":
        await_store(options["--master-addr"], int(options["--master-port"]))


def await_store(address: str, port: int) -> None:
    """Wait until the store listens, since torch sleeps for about a second if it finds none."""
    deadline = time.monotonic() + _STORE_PATIENCE
    while time.monotonic() < deadline:
        try:
            socket.create_connection((address, port), _STORE_PATIENCE).close()
            return
        except OSError:
            time.sleep(_STORE_INTERVAL)


def _formatted_record(*args: Any, **options: Any) -> logging.LogRecord:
    """Format exceptions here. torch would import Dynamo for that, which needs what we left out."""
    record = logging.LogRecord(*args, **options)
    if record.exc_info:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
        record.exc_info = None
    return record
