"""`trainlaunch report`: a job's records as text, or as one page."""

import argparse
import sys
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.record.reading import (
    DEFAULT_PARENT,
    job_files,
    latest_run,
    printable,
    read_records,
)
from trainlaunch.report.overview import Overview
from trainlaunch.report.page import as_page
from trainlaunch.report.text import as_text

_PAGE = Path("trainlaunch-report.html")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [DIR | URL] [--html [FILE]]"
    parser.epilog = "Exits with 0 if there is a record to show, however the job ended."
    parser.add_argument(
        "source",
        nargs="?",
        metavar="DIR | URL",
        help="the job's output folder or output.tar.gz, here or at an s3:// URL; or a folder of "
        f"runs, for the latest (default: {DEFAULT_PARENT}/)",
    )
    parser.add_argument(
        "--html",
        type=Path,
        nargs="?",
        const=_PAGE,
        metavar="FILE",
        help=f"write one self-contained page (default: {_PAGE})",
    )


def main(options: argparse.Namespace) -> int:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if options.source and options.source.lower().startswith("s3://"):
        from trainlaunch.report.remote import read_from_s3

        source, overview = None, Overview(*read_from_s3(options.source))
    else:
        source = _choose(None if options.source is None else Path(options.source))
        overview = Overview(*read_records(source))
    if options.html is None:
        print(as_text(overview), flush=True)
        return 0
    try:
        if source and options.html.exists() and options.html.samefile(source):
            raise JobError(f"{options.html} is the report's source. Give --html another name.")
        options.html.write_text(as_page(overview), encoding="utf-8")
    except OSError as error:
        raise JobError(
            f"Cannot write {options.html}: {error.strerror}. Give --html another name."
        ) from None
    print(f"Wrote {options.html}", flush=True)
    return 0


def _choose(given: Path | None) -> Path:
    # No name is needed inside a run's folder either, or inside a folder of runs.
    source = given or (DEFAULT_PARENT if DEFAULT_PARENT.is_dir() else Path())
    if latest := latest_run(source):
        print(f"The latest run is {printable(str(latest))}", file=sys.stderr, flush=True)
    elif given is None and not job_files(source):
        raise JobError(
            f"There is no run in {DEFAULT_PARENT}/ here. Name the job's output folder, or its "
            "output.tar.gz."
        )
    return latest or source
