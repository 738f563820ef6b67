"""What every rank runs in place of the script."""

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
# Time to reach the store, however late it is. Other ranks give rank 0 as long to speak first,
# which spares the store a question from every rank about every rank.
_MOMENT = 3.0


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
        fail(_breakdown(step, error, config.host))
    exchange = StoreExchange(config)
    outcome: list[BaseException | None] = []

    def work() -> None:
        try:
            collectives.run_tests(exchange, backend)
            outcome.append(None)
        except PreflightError as fault:
            outcome.append(fault)
        except BaseException as error:
            outcome.append(_breakdown(exchange.step, error, exchange.host, exchange.rank))

    # A collective that hangs cannot be interrupted, so this thread keeps the time.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    time_left = max(_START + config.timeout - time.monotonic(), _MOMENT)
    worker.join(time_left + _MOMENT * bool(exchange.rank))
    if failure := outcome[0] if outcome else exchange.overdue():
        fail(failure)
    os._exit(0)  # Unloading torch takes half a second.


def _breakdown(
    step: str, error: BaseException, host: str, rank: int | None = None
) -> PreflightCrash:
    traceback.print_exception(error)
    said = without_frames(str(error)).strip().partition("\n\n")[0]
    what = f"Error in {step}: {type(error).__name__}: {said}"
    breakdown = PreflightCrash(what, "Run `trainlaunch doctor` in the image.", host, rank)
    breakdown.__cause__ = error  # It may tell of a broken device.
    return breakdown
