"""The report as one page. It is built as a tree, so no text of a record can become markup."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from trainlaunch.diagnose.wording import name_hosts, name_ranks
from trainlaunch.report.collectives import Column, Comparison, compare
from trainlaunch.report.overview import TIME_COLUMNS, Attempt, Overview, Span
from trainlaunch.report.words import counted, duration, ending, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_KINDS = ("join", "prepare", "succeeded", "failed", "hung", "stopped", "linger", "unfinished")
_FEWEST_GROUPS, _MOST_GROUPS = 3, 6
_ROOMY_HOSTS = 16
_TICKS = 4


def as_page(overview: Overview) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", overview.title),
        _tag("style", files("trainlaunch.report").joinpath("page.css").read_text()),
    )
    page = _tag("html", head, _tag("body", *_body(overview)), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _body(overview: Overview) -> Iterator[Element]:
    yield _tag("h1", overview.title)
    yield _tag("p", overview.facts, css="note")
    if overview.summary:
        yield _tag("pre", overview.summary, css=f"verdict {ending(overview.verdict)}")
    if overview.detail:
        yield _tag("pre", overview.detail)
    if warnings := overview.warnings:
        yield _tag("ul", *(_tag("li", warning) for warning in warnings), css="warnings")
    yield _tag("h2", "Timeline")
    yield from _timeline(overview)
    yield _tag("table", _row("th", TIME_COLUMNS), *(_row("td", row) for row in overview.times))
    if overview.attempts:
        yield _tag("h2", "Attempts")
    for attempt in overview.attempts:
        yield _tag("section", *_attempt(attempt), css=ending(attempt.verdict))
    for title, rows in overview.plans:
        yield _tag("h2", title)
        cells = (_tag("tr", _tag("th", name), _tag("td", value)) for name, value in rows)
        yield _tag("table", *cells, css="plan")


def _timeline(overview: Overview) -> Iterator[Element]:
    spans = [span for row in overview.spans.values() for span in row]
    # Leave room for a phase that has no end.
    total = (overview.seconds or 1) * (1 if all(span.closed for span in spans) else 1.15)
    lanes = []
    for host in overview.hosts:
        bars = [_bar(span, total) for span in overview.spans.get(host, ())]
        track = _tag("div", *bars, css="track") if bars else _tag("div", "no record", css="track")
        lanes.append(_lane(host, track))
    crowded = " crowded" if len(lanes) > _ROOMY_HOSTS else ""
    ticks = (_tag("span", duration(total * n / _TICKS)) for n in range(_TICKS))
    axis = _lane("", _tag("div", *ticks, css="axis"))
    yield _tag("div", axis, *lanes, css=f"timeline{crowded}")
    used = {_kind(span) for span in spans}
    keys = (_tag("span", kind, css=f"key {kind}") for kind in _KINDS if kind in used)
    yield _tag("p", *keys, "Each host is placed by its own clock.", css="note")


def _lane(name: str, content: Element) -> Element:
    return _tag("div", _tag("div", name, css="host", title=name), content, css="lane")


def _kind(span: Span) -> str:
    if span.phase.attempt or not span.closed or (span.verdict and span.verdict.cause):
        return ending(span.verdict)
    return span.phase.name if span.phase.name in _KINDS else "prepare"


def _bar(span: Span, total: float) -> Element:
    width = (span.end if span.closed else total) - span.start
    length = duration(width) if span.closed else "the record ends here"
    return _tag(
        "div",
        span.label if width / total > 0.06 else "",
        css=f"bar {_kind(span)}",
        style=f"left:{span.start / total:.3%};width:{width / total:.3%}",
        title=f"{span.host}, {span.label}: {length}",
    )


def _attempt(attempt: Attempt) -> Iterator[Element]:
    yield _tag("h3", attempt.title)
    if attempt.summary:
        yield _tag("pre", attempt.summary)
    comparisons = compare(attempt.ranks)
    parting = [comparison.parting is not None for comparison in comparisons]
    shown = min(max(sum(parting), _FEWEST_GROUPS), _MOST_GROUPS)
    for comparison in comparisons[:shown]:
        yield from _comparison(comparison)
    if rest := parting[shown:]:
        more = f"Not shown: {counted(len(rest), 'more group')}. Ranks part in {sum(rest)} of them."
        yield _tag("p", more, css="note")
    for title, text in (("Detail", attempt.detail), ("Stacks", attempt.stacks)):
        if text:
            yield _tag("details", _tag("summary", title), _tag("pre", text), open="")


def _comparison(comparison: Comparison) -> Iterator[Element]:
    columns = comparison.columns
    yield _tag("h4", comparison.title)
    rows = [_tag("tr", _tag("td"), *map(_heading, columns))]
    for number in comparison.numbers:
        parts = number == comparison.parting
        name = f"#{number}" if number >= 0 else "last" if number == -1 else f"{-1 - number} before"
        mark = ["ranks disagree" if comparison.disagree else "ranks part"] if parts else []
        label = _tag("th", name, *(_tag("small", text) for text in mark))
        cells = (_cell(column, number) for column in columns)
        rows.append(_tag("tr", label, *cells, css="parting" if parts else ""))
    rows.append(_tag("tr", _tag("th", "now at"), *map(_whereabouts, columns)))
    yield _tag("div", _tag("table", *rows, css="calls"), css="wide")
    if hidden := [state.rank for column in comparison.hidden for state in column.ranks]:
        others = counted(len(comparison.hidden), "more column")
        yield _tag("p", f"Not shown: {others}, for {name_ranks(hidden)}.", css="note")


def _heading(column: Column) -> Element:
    hosts = name_hosts(list(dict.fromkeys(state.host for state in column.ranks)), most=2)
    count = f"{len(column.ranks):,} ranks " if len(column.ranks) > 1 else ""
    return _tag(
        "th",
        name_ranks([state.rank for state in column.ranks], most=4),
        _tag("small", f"{count}on {hosts} ({column.ranks[0].state})"),
    )


def _cell(column: Column, number: int) -> Element:
    call = column.calls.get(number)
    if call is None:
        return _tag("td", column.lacks(number) if number >= 0 else "", css="absent")
    waiting = [_tag("em", "unfinished")] if call.pending else []
    return _tag("td", f"{call.operation}({call.tensors})", *waiting, _tag("small", call.place))


def _whereabouts(column: Column) -> Element:
    places = {state.place for state in column.ranks}
    return _tag("td", f"{len(places)} places" if len(places) > 1 else places.pop() or "unknown")


def _row(kind: str, cells: Sequence[str]) -> Element:
    return _tag("tr", *(_tag(kind, cell) for cell in cells))


def _tag(kind: str, /, *content: Element | str, css: str = "", **attributes: str) -> Element:
    element = Element(kind, {name: printable(value) for name, value in attributes.items()})
    if css:
        element.set("class", css)
    for item in content:
        if not isinstance(item, str):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(item)
        else:
            element.text = (element.text or "") + printable(item)
    return element
