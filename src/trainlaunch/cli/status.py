"""`trainlaunch status`: a job as it is now, from its records."""

import argparse
import sys
import time
from collections.abc import Iterator

from trainlaunch.cli.source import add_source, choose, read_overview
from trainlaunch.errors import JobError
from trainlaunch.record.reading import printable
from trainlaunch.report.data import status_json
from trainlaunch.report.overview import Overview
from trainlaunch.report.text import status_text

_EVERY = 2.0
_CLEAR = "\x1b[H\x1b[2J"


def configure(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--watch", action="store_true", help="redraw until the job has ended")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def _follow(given: str | None) -> Iterator[Overview]:
    """A job that has just been submitted has no record, and it gets a new one as its hosts meet."""
    source, has_said = "", False
    while True:
        began = time.monotonic()
        try:
            source = source or choose(given, prefers_here=False)
            yield read_overview(source)
        except JobError:
            if not (given or source):
                raise
            if not has_said:
                print(f"Waiting for a record in {printable(given or source)}.", file=sys.stderr)
            source, has_said = "", True
        # A large job's records take long to read, and a login node is shared.
        time.sleep(max(_EVERY, 3 * (time.monotonic() - began)))


def main(options: argparse.Namespace) -> int:
    show = status_json if options.json else status_text
    if not options.watch:
        print(show(read_overview(choose(options.source, prefers_here=False))))
        return 0
    clear = _CLEAR if sys.stdout.isatty() and not options.json else ""
    for overview in _follow(options.source):
        gap = "" if options.json or overview.verdict else "\n"
        print(clear + show(overview) + gap, flush=True)
        if overview.verdict:
            break
    return 0
