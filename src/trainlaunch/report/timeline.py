"""Lays out each host's phases on the page's timeline."""

from dataclasses import dataclass

from trainlaunch.report.answer import worst_stragglers
from trainlaunch.report.overview import Overview, Span
from trainlaunch.report.words import ending

_KINDS = (
    *("join", "prepare", "succeeded", "slowed", "failed", "hung", "stopped", "linger"),
    "unfinished",
)
_MOST_LANES = 16


@dataclass(frozen=True)
class Bar:
    """``left`` and ``width`` are shares of the whole."""

    span: Span
    kind: str
    left: float
    width: float


class Timeline:
    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        closed = all(span.closed for row in overview.spans.values() for span in row)
        # Leave room for a phase that has no end.
        self.seconds = (overview.seconds or 1) * (1 if closed else 1.15)
        self.lanes = {
            host: [self._bar(span) for span in overview.spans.get(host, ())]
            for host in _telling_hosts(overview)
        }
        kinds = {bar.kind for lane in self.lanes.values() for bar in lane}
        self.kinds = sorted(kinds, key=_KINDS.index)

    def _bar(self, span: Span) -> Bar:
        end = span.end if span.closed else self.seconds
        left, width = span.start / self.seconds, (end - span.start) / self.seconds
        return Bar(span, self._kind(span), left, width)

    def _kind(self, span: Span) -> str:
        if span.phase.attempt or not span.closed or (span.verdict and span.verdict.cause):
            kind, answer = ending(span.verdict), self._overview.answer
            slowed = span.phase.name == "train" and answer and answer.findings
            return "slowed" if slowed and kind == "succeeded" else kind
        return span.phase.name if span.phase.name in _KINDS else "prepare"


def _telling_hosts(overview: Overview) -> list[str]:
    """Of many: the first, those at fault or slowest, then those whose records lack something."""
    verdicts = [overview.verdict, *(attempt.verdict for attempt in overview.attempts)]
    rows = overview.spans
    wanted = [
        overview.hosts[0],
        *(verdict.cause.host for verdict in verdicts if verdict and verdict.cause),
        *(one.host for one in (worst_stragglers(overview.training) if overview.training else ())),
        *(longest_on for *_, longest_on in overview.times),
        *(host for host in overview.hosts if not (rows.get(host) and rows[host][-1].closed)),
        *overview.hosts,
    ]
    known = set(overview.hosts)
    kept = [host for host in dict.fromkeys(wanted) if host in known][:_MOST_LANES]
    return sorted(kept, key=overview.hosts.index)
