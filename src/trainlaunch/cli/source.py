"""Reads the job that `status` or `report` is to show."""

import argparse
import os
import sys
import time
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.paths import Paths
from trainlaunch.record.latest import DEFAULT_PARENT, is_a_job, latest_of_user, latest_run
from trainlaunch.record.reading import printable, read_records
from trainlaunch.report.overview import Overview


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if there is a record to show, however the job has gone."
    parser.add_argument(
        "source",
        nargs="?",
        metavar="DIR | URL",
        help="the job's output folder or output.tar.gz, here or at an s3:// URL; or a folder of "
        "runs, for the latest (default: your latest job)",
    )


def choose(given: str | None, *, prefers_here: bool) -> str:
    """With `prefers_here`, a run in the working directory beats a later job elsewhere."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if given is not None and _is_url(given):
        return given
    source = Path(given) if given else DEFAULT_PARENT if DEFAULT_PARENT.is_dir() else Path()
    latest = latest_run(source)
    if given is None and not is_a_job(source) and not (latest and prefers_here):
        latest = latest_of_user(Paths.from_environ(os.environ).base, *filter(None, [latest]))
        if not latest:
            raise JobError(
                f"There is no run in {DEFAULT_PARENT}/ here, and no other job of yours is known. "
                "Name the job's output folder, its --log-dir, or its output.tar.gz."
            )
    if latest:
        print(f"The latest run is {printable(str(latest))}", file=sys.stderr, flush=True)
    return str(latest or source)


def read_overview(source: str) -> Overview:
    now = time.time()
    if _is_url(source):
        from trainlaunch.report.remote import read_from_s3

        return Overview(*read_from_s3(source), now)
    return Overview(*read_records(Path(source)), now)


def _is_url(source: str) -> bool:
    return source.lower().startswith("s3://")
