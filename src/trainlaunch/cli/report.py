"""`trainlaunch report`: a job's records as text, or as one page."""

import argparse
import sys
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.report.overview import Overview
from trainlaunch.report.page import as_page
from trainlaunch.report.reading import read_records
from trainlaunch.report.text import as_text

_PAGE = Path("trainlaunch-report.html")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] DIR [--html [FILE]]"
    parser.epilog = "Exits with 0 if there is a record to show, however the job ended."
    parser.add_argument(
        "source", type=Path, metavar="DIR", help="the job's output folder, or its output.tar.gz"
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
    overview = Overview(*read_records(options.source))
    if options.html is None:
        print(as_text(overview), flush=True)
        return 0
    try:
        if options.html.exists() and options.html.samefile(options.source):
            raise JobError(f"{options.html} is the report's source. Give --html another name.")
        options.html.write_text(as_page(overview), encoding="utf-8")
    except OSError as error:
        raise JobError(
            f"Cannot write {options.html}: {error.strerror}. Give --html another name."
        ) from None
    print(f"Wrote {options.html}", flush=True)
    return 0
