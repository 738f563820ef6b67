"""`trainlaunch report`: a job's records as text, as JSON, or as one page."""

import argparse
import os
from pathlib import Path

from trainlaunch.cli.source import add_source, choose, read_overview
from trainlaunch.errors import JobError
from trainlaunch.report.data import report_json
from trainlaunch.report.text import as_text

_PAGE = Path("trainlaunch-report.html")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [DIR | URL] [--json | --html [FILE]]"
    add_source(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the hosts' records, put together")
    form.add_argument(
        "--html",
        type=Path,
        nargs="?",
        const=_PAGE,
        metavar="FILE",
        help=f"write one self-contained page (default: {_PAGE})",
    )


def main(options: argparse.Namespace) -> int:
    source = choose(options.source, prefers_here=True)
    overview = read_overview(source)
    if options.html is None:
        print(report_json(overview) if options.json else as_text(overview), flush=True)
        return 0
    from trainlaunch.report.page import as_page  # Only the page needs Jinja.

    try:
        if options.html.exists() and os.path.exists(source) and options.html.samefile(source):
            raise JobError(f"{options.html} is the report's source. Give --html another name.")
        options.html.write_text(as_page(overview), encoding="utf-8")
    except OSError as error:
        raise JobError(
            f"Cannot write {options.html}: {error.strerror}. Give --html another name."
        ) from None
    print(f"Wrote {options.html}", flush=True)
    return 0
