"""The entry point for the stock `train` command of sagemaker-training.

An image selects it with `SAGEMAKER_TRAINING_MODULE=trainlaunch.training:main`.
"""

import multiprocessing
import os
import sys
from contextlib import suppress
from typing import NoReturn

from trainlaunch.job.paths import Paths
from trainlaunch.startup import SELF, hold_signals


def main() -> NoReturn:
    """Replace this process with `trainlaunch train`.

    This never returns or raises, since the stock command would report a `SystemExit` as success.
    """
    try:
        hold_signals()
        _end_stock_sync()
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
        os.execv(sys.executable, [*SELF, "train"])
    except BaseException as error:
        os.write(2, f"trainlaunch: error: Could not start {sys.executable}: {error}\n".encode())
    finally:
        os._exit(1)


def _end_stock_sync() -> None:
    """End the stock command's sync of `output/intermediate`, which has uploaded nothing yet.

    The supervisor starts the sync again, as a process that cannot outlive the job.
    """
    for watcher in multiprocessing.active_children():
        watcher.kill()
        watcher.join()
        intermediate = Paths.from_environ(os.environ).intermediate
        with suppress(OSError):
            (intermediate / ".tmp.sagemaker_s3_sync").rmdir()
            intermediate.rmdir()
