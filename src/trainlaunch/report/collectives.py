"""Lays the ranks' last collectives side by side, with one column for ranks that did the same."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainlaunch.diagnose.evidence import DEFAULT_GROUP
from trainlaunch.record.format import StoredCall, StoredRank

_MOST_COLUMNS = 6
_MOST_ROWS = 10
_ROWS_BEFORE = 4

_History = dict[int, StoredCall]


@dataclass(frozen=True)
class Column:
    ranks: tuple[StoredRank, ...]
    calls: _History
    # The ranks last issued this number. It is None if their recorders could not be read.
    reached: int | None

    def lacks(self, number: int) -> str:
        """Say why the column has no call with this number."""
        if self.reached is None:
            return "nothing recorded"
        return "not reached" if number > self.reached else "not kept"


@dataclass(frozen=True)
class Comparison:
    title: str
    # The column with the most ranks comes first.
    columns: tuple[Column, ...]
    numbers: tuple[int, ...]
    # The ranks diverge at this number: by different calls if `disagree`, else by a missing one.
    parting: int | None = None
    disagree: bool = False
    hidden: tuple[Column, ...] = ()


def compare(states: Sequence[StoredRank]) -> list[Comparison]:
    """Compare the calls of each group separately. Groups whose ranks diverge come first."""
    if any(state.refused for state in states):
        # The recorders then hold little but the check's own traffic.
        refusals = [(s, {s.refused.number: s.refused} if s.refused else {}, None) for s in states]
        return [_comparison("Calls that check_order refused", _columns(refusals))]
    histories: dict[str, dict[int, _History]] = defaultdict(lambda: defaultdict(dict))
    members = defaultdict(list)
    for state in states:
        shared = [call for call in state.calls if call.signature]
        for call in shared:
            # The parts of a coalesced call share its number.
            histories[call.stream][state.rank].setdefault(call.number, call)
        for group in {DEFAULT_GROUP, *state.groups, *(call.group for call in shared)}:
            members[group].append(state)
    comparisons = []
    for stream, by_rank in histories.items():
        backend, _, group = stream.partition(" ")
        name = "The default group" if group == DEFAULT_GROUP else f"Group {group}"
        ranks = [(s, by_rank[s.rank], _reached(s, stream)) for s in members[group]]
        comparisons.append(_comparison(f"{name} ({backend})", _columns(ranks)))
    comparisons += _unnumbered(states)
    return sorted(comparisons, key=lambda c: (not c.disagree, c.parting is None))


def _reached(state: StoredRank, stream: str) -> int | None:
    return state.reached.get(stream, 0 if state.groups or state.reached else None)


def _unnumbered(states: Sequence[StoredRank]) -> list[Comparison]:
    """Compare sends and receives. They have no shared numbers, so each rank's last one is -1."""
    ranks = []
    for state in states:
        if calls := [call for call in state.calls if not call.signature][-_MOST_ROWS:]:
            ranks.append((state, dict(enumerate(calls, start=-len(calls))), None))
    if not ranks:
        return []
    columns = _columns(ranks)
    numbers = tuple(range(-max(len(column.calls) for column in columns), 0))
    return [_narrowed(Comparison("Calls with no shared order", columns, numbers))]


def _columns(ranks: Sequence[tuple[StoredRank, _History, int | None]]) -> tuple[Column, ...]:
    alike = defaultdict(list)
    for state, history, reached in ranks:
        steps = [(n, c.signature or c.operation, c.pending, c.place) for n, c in history.items()]
        alike[state.state, reached, tuple(steps)].append((state, history))
    columns = []
    for (_, reached, _), group in alike.items():
        calls = dict(group[0][1])
        for number, call in calls.items():
            # Shapes may rightly differ, as in an all-to-all with uneven splits.
            if any(history[number].tensors != call.tensors for _, history in group):
                calls[number] = replace(call, tensors="various shapes")
        columns.append(Column(tuple(state for state, _ in group), calls, reached))
    return tuple(sorted(columns, key=lambda c: (-len(c.ranks), c.ranks[0].rank)))


def _comparison(title: str, columns: tuple[Column, ...]) -> Comparison:
    numbers = sorted({number for column in columns for number in column.calls})
    disputed = next((n for n in numbers if len(_signatures(columns, n) - {None}) > 1), None)
    missed = next((n for n in numbers if _missed(columns, n)), None)
    parting = missed if disputed is None else disputed
    first = max(0, len(numbers) - _MOST_ROWS)
    if parting is not None:
        first = min(first, max(0, numbers.index(parting) - _ROWS_BEFORE))
    shown = tuple(numbers[first : first + _MOST_ROWS])
    return _narrowed(Comparison(title, columns, shown, parting, disputed is not None))


def _signature(column: Column, number: int | None) -> str | None:
    return column.calls[number].signature if number in column.calls else None


def _signatures(columns: Sequence[Column], number: int) -> set[str | None]:
    return {_signature(column, number) for column in columns}


def _missed(columns: Sequence[Column], number: int) -> bool:
    awaited = any(c.calls[number].pending for c in columns if number in c.calls)
    absent = (column for column in columns if number not in column.calls)
    return any(awaited if c.reached is None else c.reached < number for c in absent)


def _narrowed(comparison: Comparison) -> Comparison:
    """Hide surplus columns. Keep one for each side of the divergence, and then the rarest."""
    columns = comparison.columns
    sides: dict[str | None, int] = {}
    for index, column in enumerate(columns):
        sides.setdefault(_signature(column, comparison.parting), index)
    wanted = dict.fromkeys((0, *reversed(sides.values()), *reversed(range(len(columns)))))
    kept = set(list(wanted)[:_MOST_COLUMNS])
    return replace(
        comparison,
        columns=tuple(column for index, column in enumerate(columns) if index in kept),
        hidden=tuple(column for index, column in enumerate(columns) if index not in kept),
    )
