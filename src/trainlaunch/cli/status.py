"""`trainlaunch status`: a job as it is now, from its records."""

import argparse
import sys
import time
from contextlib import suppress
from itertools import count

from trainlaunch.cli.source import add_source, choose, read_overview
from trainlaunch.errors import JobError
from trainlaunch.record.reading import printable
from trainlaunch.report.data import status_json
from trainlaunch.report.text import status_text

_EVERY = 2.0
_CLEAR = "\x1b[H\x1b[2J"


def configure(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--watch", action="store_true", help="redraw until the job has ended")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def _await_records(given: str) -> str:
    """A job that has just been submitted has no record until its hosts have met."""
    for turn in count():
        with suppress(JobError):
            read_overview(source := choose(given, prefers_here=False))
            break
        if not turn:
            print(f"Waiting for a record in {printable(given)}.", file=sys.stderr, flush=True)
        time.sleep(_EVERY)
    return source


def main(options: argparse.Namespace) -> int:
    source = _await_records(options.source) if options.watch and options.source else None
    source = source or choose(options.source, prefers_here=False)
    redraws = options.watch and not options.json
    while True:
        began = time.monotonic()
        overview = read_overview(source)
        text = status_json(overview) if options.json else status_text(overview)
        print(_CLEAR * (redraws and sys.stdout.isatty()) + text, flush=True)
        if not options.watch or overview.verdict:
            return 0
        print("\n" * redraws, end="")
        # A large job's records take long to read, and a login node is shared.
        time.sleep(max(_EVERY, 3 * (time.monotonic() - began)))
