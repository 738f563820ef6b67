"""The report as one page: page.html, and the layout that it needs worked out."""

from dataclasses import dataclass

import jinja2

from trainlaunch.diagnose.wording import name_hosts, name_ranks
from trainlaunch.report.collectives import compare
from trainlaunch.report.overview import TIME_COLUMNS, Overview, Span
from trainlaunch.report.words import counted, duration, ending, printable

_KINDS = ("join", "prepare", "succeeded", "failed", "hung", "stopped", "linger", "unfinished")


@dataclass(frozen=True)
class _Bar:
    """A phase on the timeline. ``left`` and ``width`` are shares of the whole."""

    span: Span
    kind: str
    left: float
    width: float


def as_page(overview: Overview) -> str:
    spans = [span for row in overview.spans.values() for span in row]
    # Leave room for a phase that has no end.
    total = (overview.seconds or 1) * (1 if all(span.closed for span in spans) else 1.15)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainlaunch.report", "."),
        autoescape=True,
        finalize=lambda value: printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for function in (compare, counted, duration, ending, name_hosts, name_ranks):
        templates.globals[function.__name__] = function
    return templates.get_template("page.html").render(
        overview=overview,
        total=total,
        bars={host: [_bar(span, total) for span in row] for host, row in overview.spans.items()},
        kinds=sorted({_kind(span) for span in spans}, key=_KINDS.index),
        time_columns=TIME_COLUMNS,
    )


def _bar(span: Span, total: float) -> _Bar:
    end = span.end if span.closed else total
    return _Bar(span, _kind(span), span.start / total, (end - span.start) / total)


def _kind(span: Span) -> str:
    if span.phase.attempt or not span.closed or (span.verdict and span.verdict.cause):
        return ending(span.verdict)
    return span.phase.name if span.phase.name in _KINDS else "prepare"
