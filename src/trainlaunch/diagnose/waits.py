"""Works out who waits for whom, and follows the waits to their root.

On a GPU a rank issues many calls ahead. It waits in the oldest unfinished one, and the later ones
queue behind that.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainlaunch.diagnose.evidence import DEFAULT_GROUP, Call, RankState

# No rank can finish one of these before all have done their part.
_MUTUAL = ("all_reduce", "allreduce", "all_gather", "reduce_scatter", "all_to_all")


@dataclass(frozen=True, eq=False)
class Wait:
    """A call, and the ranks that have not got through it."""

    call: Call
    ranks: list[RankState]


class Holdup(NamedTuple):
    wait: Wait
    # These ranks keep the wait from ending. The most suspect comes first.
    by: list[RankState]


def awaited(state: RankState) -> list[Call]:
    """Give the call that a rank waits in, or all sends and receives of the batch it waits in."""
    first = state.awaited
    if first and first.group:
        batch = (call for call in state.calls if call.pending and call.peer is not None)
        same = [c for c in batch if (c.stream, c.number) == (first.stream, first.number)]
        return [first] if first.peer is None else same
    # Setting a group up, Gloo's send and recv, and waits under check_order show only in the stack.
    return [Call("", 0, state.inside, place=state.place)] if state.inside else []


class Waits:
    """The graph of who waits for whom, at one moment."""

    def __init__(self, states: Sequence[RankState]) -> None:
        self._states = states
        # The wait with the most ranks comes first.
        self.current = _gather(states, awaited)
        self._queued = _gather(states, _queued)
        self._by_rank = {state.rank: state for state in states}
        self._members = _members(states)
        self._holdups = [Holdup(wait, self._elsewhere(wait)) for wait in self.current]

    def absent(self, *, only_exited: bool = False) -> Holdup | None:
        """Find ranks that wait for nobody, and have not made a call in which others wait."""
        return self._absent_from(self.current, only_exited)

    def lagging(self) -> Holdup | None:
        """Find ranks whose GPUs have not finished a collective that the others' GPUs have."""
        waits = [wait for wait in self.current if self._is_over_for_others(wait.call)]
        return Holdup(waits[0], [s for wait in waits for s in wait.ranks]) if waits else None

    def complete(self) -> Wait | None:
        """Find a call that all of its ranks have reached."""
        if self.current and all(state.connects for state in self._states):
            return self.current[0]  # Whatever their first calls, all wait for NCCL to connect.
        return next((holdup.wait for holdup in self._holdups if not holdup.by), None)

    def circular(self) -> Holdup | None:
        """Give the best lead when every missing rank has an unfinished call of its own.

        That is a deadlock, or a rank that went astray after an asynchronous call.
        """
        if absent := self._absent_from(self._queued, only_exited=False):
            return absent
        alike, in_circle = Counter(state.stack for state in self._states), self._circle()
        return _most_suspect(
            [*self._holdups, *(Holdup(wait, self._owing(wait)) for wait in self._queued)],
            lambda s: (s.held_up, bool(s.awaited), s.rank not in in_circle, alike[s.stack]),
        )

    def _absent_from(self, waits: Sequence[Wait], only_exited: bool) -> Holdup | None:
        holdups = []
        for wait in waits:
            free = [state for state in self._owing(wait) if not awaited(state)]
            if only_exited:
                free = [state for state in free if state.state == "exited"]
            if not wait.call.stream:  # Those that are held up may be in this very call.
                free = [state for state in free if not state.held_up] or free
            holdups.append(Holdup(wait, free))
        # A rank that finished its own work is less suspect than one that is stuck.
        return _most_suspect(holdups, lambda state: (state.held_up, state.state == "exited"))

    def _is_over_for_others(self, call: Call) -> bool:
        if not (call.is_nccl and call.signature and any(n in call.operation for n in _MUTUAL)):
            return False
        # Failed ranks prove nothing, because the recorder counts an aborted call as finished.
        return any(s.state == "running" and _has_finished(s, call) for s in self._in_group(call))

    def _circle(self) -> set[int]:
        """Find the ranks in a deadlock, by repeatedly removing those that hold nobody up."""
        left, before = set(self._by_rank), None
        while left != before:
            holdups = [h for h in self._holdups if any(s.rank in left for s in h.wait.ranks)]
            left, before = {state.rank for holdup in holdups for state in holdup.by}, left
        return left

    def _in_group(self, call: Call) -> Sequence[RankState]:
        if call.peer is not None:
            return [self._by_rank[call.peer]] if call.peer in self._by_rank else []
        return self._states if call.group in (DEFAULT_GROUP, "") else self._members[call.group]

    def _others(self, wait: Wait) -> list[RankState]:
        there = {state.rank for state in wait.ranks}
        return [state for state in self._in_group(wait.call) if state.rank not in there]

    def _owing(self, wait: Wait) -> list[RankState]:
        """Give the other ranks of the group that have not even issued their side of the call."""
        call = wait.call
        if call.signature:
            return [s for s in self._others(wait) if s.reached.get(call.stream, 0) < call.number]
        return [s for s in self._others(wait) if not _answers(wait, _pending(s))]

    def _elsewhere(self, wait: Wait) -> list[RankState]:
        """Give the other ranks of the group that neither wait in the call nor have finished it."""
        if wait.call.signature:
            return [state for state in self._others(wait) if not _has_finished(state, wait.call)]
        return [state for state in self._others(wait) if not _answers(wait, awaited(state))]


def _gather(states: Sequence[RankState], calls_of: Callable[[RankState], list[Call]]) -> list[Wait]:
    waits: dict[tuple[str, int, str], Wait] = {}
    for state in states:
        for key, call in {_identity(call): call for call in calls_of(state)}.items():
            waits.setdefault(key, Wait(call, [])).ranks.append(state)
    return sorted(waits.values(), key=lambda wait: -len(wait.ranks))


def _identity(call: Call) -> tuple[str, int, str]:
    return call.stream, call.number if call.signature else 0, call.operation


def _pending(state: RankState) -> list[Call]:
    return [call for call in state.calls if call.pending and call.group]


def _queued(state: RankState) -> list[Call]:
    first = awaited(state)
    return [call for call in _pending(state) if call not in first]


def _members(states: Sequence[RankState]) -> dict[str, list[RankState]]:
    """List each group's ranks. A rank that did not answer is in any group with no known list."""
    listed = {state.awaited.group: state.peers for state in states if state.awaited and state.peers}
    names = {call.group for state in states for call in state.calls}
    members = defaultdict(list)
    for state in states:
        groups: Iterable[str] = state.groups
        if not (state.groups or state.reached):
            groups = (name for name in names if state.rank in listed.get(name, [state.rank]))
        for name in groups:
            members[name].append(state)
    return members


def _answers(wait: Wait, calls: Sequence[Call]) -> bool:
    """True if `calls` include the other side of a wait that has no shared number, like a send."""
    own = wait.call
    calls = [call for call in calls if call.stream and call.stream == own.stream]
    if own.peer is None:
        return any(call.operation == own.operation for call in calls)
    sends = own.operation.startswith("send")
    served = {call.peer for call in calls if call.operation.startswith("send") != sends}
    return all(state.rank in served for state in wait.ranks)


def _has_finished(state: RankState, call: Call) -> bool:
    reached = state.reached.get(call.stream, 0)
    same = (c for c in state.calls if c.pending and c.signature and c.stream == call.stream)
    first_open = min((c.number for c in same), default=reached + (not state.inside))
    return first_open > call.number


def _most_suspect(
    holdups: Sequence[Holdup], innocence: Callable[[RankState], tuple[int, ...]]
) -> Holdup | None:
    ordered = [Holdup(wait, sorted(by, key=innocence)) for wait, by in holdups if by]
    return min(ordered, key=lambda holdup: innocence(holdup.by[0]), default=None)
