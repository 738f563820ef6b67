"""Short phrases for durations, and for any number of ranks, hosts and stacks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # This file is imported early, where start-up time counts.
    from trainlaunch.diagnose.evidence import RankState
    from trainlaunch.record.format import StoredRank

_MOST_STACKS = 12


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def step_time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{float(f'{seconds * 1000:.3g}'):g} ms"
    return f"{seconds:.3g} s" if seconds < 59.95 else duration(seconds)


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, this keeps the case of names such as DataLoader."""
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def name_ranks(ranks: Sequence[int], most: int = 8) -> str:
    """Give "rank 3" or "ranks 0-2, 4", with at most `most` ranges."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] + 1 >= rank:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return _name_spans(spans, len(ranks), most)


def name_missing(ranks: Collection[int], size: int, most: int = 8) -> str:
    """Name the ranks below `size` that are not in `ranks`. A huge `size` costs nothing."""
    edges = [-1, *sorted(ranks), size]
    gaps = [[a + 1, b - 1] for a, b in pairwise(edges) if b - a > 1]
    return _name_spans(gaps, size - len(ranks), most)


def _name_spans(spans: Sequence[Sequence[int]], count: int, most: int) -> str:
    named = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:most])
    rest = sum(b - a + 1 for a, b in spans[most:])
    more = f" and {rest} more" if rest else ""
    return f"{'rank' if count == 1 else 'ranks'} {named}{more}"


def name_hosts(hosts: Sequence[str], most: int = 10) -> str:
    return ", ".join(hosts[:most]) + (f" and {len(hosts) - most} more" if hosts[most:] else "")


def grouped_stacks(states: "Sequence[RankState | StoredRank]") -> str:
    """Show each distinct stack once, the rarest first."""
    alike = defaultdict(list)
    for state in states:
        alike[state.state, state.stack, state.workers].append(state)
    groups = sorted(alike.values(), key=lambda group: (len(group), group[0].rank))
    blocks = []
    for group in groups[:_MOST_STACKS]:
        first = group[0]
        ranks = name_ranks([state.rank for state in group]).capitalize()
        hosts = name_hosts(list(dict.fromkeys(state.host for state in group)), most=3)
        waits = first.state == "running" and (first.inside or any(c.pending for c in first.calls))
        # A live rank may well be asleep, so it is not called running.
        condition = " (waiting)" if waits else f" ({first.state})" * (first.state != "running")
        lines = [*first.stack, *(f"worker: {worker}" for worker in first.workers)]
        blocks.append("\n    ".join((f"{ranks} on {hosts}{condition}", *lines)))
    if rest := groups[_MOST_STACKS:]:
        blocks.append(f"And {sum(map(len, rest))} ranks with {len(rest)} other stacks.")
    return "\n".join(blocks)
