"""`SAGEMAKER_TRAINING_MODULE=trainlaunch.training:main`, for the stock `train` command."""

import multiprocessing
import os
import sys
from contextlib import suppress
from typing import NoReturn

from trainlaunch.job.paths import Paths
from trainlaunch.startup import SELF, hold_signals


def main() -> NoReturn:
    """Become `trainlaunch train`. Back in control, the stock one may call failure success."""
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
    """It has had nothing to upload yet. We start it again where it cannot outlive the job."""
    for watcher in multiprocessing.active_children():
        watcher.kill()
        watcher.join()
        intermediate = Paths.from_environ(os.environ).intermediate
        with suppress(OSError):
            (intermediate / ".tmp.sagemaker_s3_sync").rmdir()
            intermediate.rmdir()
