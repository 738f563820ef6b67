"""Runs the toolkit's sync of `output/intermediate` to S3 until the job ends, as a process."""

import os
import sys
from pathlib import Path

from trainlaunch.job.paths import Paths
from trainlaunch.job.toolkit import environment_module


def main() -> None:
    base, destination, region, end_mark = sys.argv[1:]
    environment_module(Paths(Path(base)))
    import multiprocessing

    from sagemaker_training import intermediate_output

    # It would end at a failure file, which a script may write in an attempt that is not the last.
    intermediate_output.success_file_path = intermediate_output.failure_file_path = end_mark
    multiprocessing.set_start_method("fork")
    endpoint = os.environ.get("S3_ENDPOINT_URL")
    with open(os.devnull, "wb") as nowhere:
        # Stdout closes once the folder is watched, which tells the supervisor to go on.
        ready = os.dup(1)
        os.dup2(nowhere.fileno(), 1)
    os.register_at_fork(after_in_child=lambda: os.close(ready))
    watcher = intermediate_output.start_sync(destination, region or None, endpoint)
    os.close(ready)
    if watcher:
        watcher.join()
