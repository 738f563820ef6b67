"""The status and the report for a terminal."""

import textwrap
from collections.abc import Sequence

from trainlaunch.diagnose.wording import duration, percent
from trainlaunch.metrics.wording import what_a_line_does
from trainlaunch.record.reading import printable
from trainlaunch.report.overview import TIME_COLUMNS, AttemptSummary, Overview
from trainlaunch.report.ranks import rank_table

# The status is to fit one screen, so it shows only this many findings and restarts.
_LATEST = 3


def status_text(overview: Overview) -> str:
    age = f", as of {duration(max(0, overview.now - overview.updated))} ago"
    findings = [note.sentence for note in overview.findings]
    return _joined(
        f"{overview.title}{age * (overview.state == 'running')}\n{overview.facts}",
        overview.summary,
        _table(rank_table(overview.ranks)),
        _section("Hosts", "\n".join(overview.warnings[:_LATEST])),
        _section("Restarted after", _latest(overview.restarts)),
        _section("Findings", _latest(findings)),
        _lines(overview),
    )


def as_text(overview: Overview) -> str:
    findings = (f"{one.sentence}\n  {one.detail}".rstrip() for one in overview.findings)
    return _joined(
        f"{overview.title}\n{overview.facts}",
        _section("Verdict" if overview.verdict else "Now", overview.summary, overview.detail),
        "" if overview.verdict else _section("Ranks", _table(rank_table(overview.ranks))),
        _section("Training", "\n".join(filter(None, (*findings, overview.speed)))),
        _lines(overview),
        _section("Hosts", "\n".join(overview.warnings)),
        *(_section(title, _table(rows)) for title, rows in overview.plans),
        _section("Time", _table([TIME_COLUMNS, *overview.times])),
        _section("Attempts", *(_attempt(it, overview.detail) for it in overview.attempts)),
    )


def _joined(*sections: str) -> str:
    return printable("\n\n".join(filter(None, sections)))


def _latest(lines: Sequence[str]) -> str:
    more = len(lines) - _LATEST
    return "\n".join([f"The report has {more} more."] * (more > 0) + list(lines[-_LATEST:]))


def _lines(overview: Overview) -> str:
    lines = overview.training.lines if overview.training else ()
    rows = [(percent(line.share).rjust(4), what_a_line_does(line)) for line in lines]
    return _section("Where a step's time goes", _table(rows))


def _attempt(attempt: AttemptSummary, shown: str) -> str:
    detail = "" if attempt.detail == shown else attempt.detail
    parts = (attempt.summary, detail, _section("Stacks", attempt.stacks))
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
