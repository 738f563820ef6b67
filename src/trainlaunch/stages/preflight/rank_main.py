"""The program that every rank runs in place of the script. It runs the tests against a deadline."""

import os
import threading
import time
import traceback

from trainlaunch.diagnose.native import without_frames
from trainlaunch.stages.preflight.contract import (
    PreflightConfig,
    PreflightCrash,
    PreflightError,
    fail,
)

# The deadline includes the import of torch.
_START = time.monotonic()
# A rank gets this long to reach the store, even if the deadline has passed. The other ranks also
# wait this much longer than rank 0, so that usually only rank 0 asks the store who is behind.
_EXTRA_SECONDS = 3.0


def main() -> None:
    os.dup2(2, 1)  # Gloo and NCCL print banners, and stdout is the script's.
    config = PreflightConfig.from_arguments()
    step = "the import of torch"
    try:
        from trainlaunch.stages.preflight import collectives, groups
        from trainlaunch.stages.preflight.groups import StoreExchange

        step = f"the import of the {config.device} stack"
        backend = groups.load_stack(config.device)
    except Exception as error:
        fail(_crash(step, error, config.host))
    exchange = StoreExchange(config)
    outcome: list[BaseException | None] = []

    def work() -> None:
        try:
            collectives.run_tests(exchange, backend)
            outcome.append(None)
        except PreflightError as fault:
            outcome.append(fault)
        except BaseException as error:
            outcome.append(_crash(exchange.step, error, exchange.host, exchange.rank))

    # A collective that hangs cannot be interrupted, so the tests run in a second thread.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    time_left = max(_START + config.timeout - time.monotonic(), _EXTRA_SECONDS)
    worker.join(time_left + _EXTRA_SECONDS * bool(exchange.rank))
    if failure := outcome[0] if outcome else exchange.overdue():
        fail(failure)
    os._exit(0)  # Unloading torch takes half a second.


def _crash(step: str, error: BaseException, host: str, rank: int | None = None) -> PreflightCrash:
    traceback.print_exception(error)
    said = without_frames(str(error)).strip().partition("\n\n")[0]
    what = f"Error in {step}: {type(error).__name__}: {said}"
    crash = PreflightCrash(what, "Run `trainlaunch doctor` in the image.", host, rank)
    crash.__cause__ = error  # The original error may show that a device is broken.
    return crash
