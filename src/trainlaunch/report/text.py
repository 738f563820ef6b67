"""The report for a terminal."""

import textwrap
from collections.abc import Sequence

from trainlaunch.record.reading import printable
from trainlaunch.report.overview import TIME_COLUMNS, AttemptSummary, Overview, TrainingSummary


def as_text(overview: Overview) -> str:
    sections = [
        f"{overview.title}\n{overview.facts}",
        _section("Verdict", overview.summary, overview.detail),
        _training(overview.training_summary) if overview.training_summary else "",
        _section("Hosts", "\n".join(overview.warnings)),
        *(_section(title, _table(rows)) for title, rows in overview.plans),
        _section("Time", _table([TIME_COLUMNS, *overview.times])),
        _section("Attempts", *map(_attempt, overview.attempts)),
    ]
    return printable("\n\n".join(filter(None, sections)))


def _training(trained: TrainingSummary) -> str:
    findings = (f"{one.sentence}\n  {one.detail}".rstrip() for one in trained.findings)
    return _section("Training", "\n".join((trained.speed, *findings)))


def _attempt(attempt: AttemptSummary) -> str:
    parts = (attempt.summary, attempt.detail, _section("Stacks", attempt.stacks))
    return _section(attempt.title, *parts) or attempt.title


def _section(title: str, *parts: str) -> str:
    body = "\n\n".join(filter(None, parts))
    return f"{title}\n{textwrap.indent(body, '  ')}" if body else ""


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Only the last column may have several lines."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        lead = "".join(map(str.ljust, cells, widths))
        lines.append((lead + last.replace("\n", "\n" + " " * len(lead))).rstrip())
    return "\n".join(lines)
