"""Finds the first collective on which the ranks of a group disagree."""

from collections import defaultdict
from collections.abc import Sequence

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import DEFAULT_GROUP, Call, RankState
from trainlaunch.diagnose.wording import grouped_stacks, name_ranks

_Parties = dict[str, list[tuple[RankState, Call]]]
_MOST_PARTIES = 3
_ADVICE = "All ranks of a group must call the same collectives, in one order, on like tensors."


def find_misorder(states: Sequence[RankState]) -> Cause | None:
    if refusals := [(state, state.refused) for state in states if state.refused]:
        parties: _Parties = defaultdict(list)
        for state, call in refusals:
            parties[call.signature].append((state, call))
        return _describe(parties, states) if len(parties) > 1 else None

    first: dict[tuple[str, int], str] = {}
    disputed = set()
    for state in states:
        previous = None
        for call in state.calls:
            # The parts of a coalesced call share its number.
            if call.signature and (slot := (call.stream, call.number)) != previous:
                previous = slot
                if first.setdefault(slot, call.signature) != call.signature:
                    disputed.add(slot)
    if not disputed:
        return _describe_overrun(states)
    stream = next(slot[0] for slot in first if slot in disputed)
    number = min(slot[1] for slot in disputed if slot[0] == stream)
    parties = defaultdict(list)
    for state in states:
        for call in state.calls:
            if call.number == number and call.stream == stream and call.signature:
                parties[call.signature].append((state, call))
                break
    return _describe(parties, states)


def name_group(call: Call) -> str:
    return "" if call.group in (DEFAULT_GROUP, "") else f" of group {call.group}"


def _describe_overrun(states: Sequence[RankState]) -> Cause | None:
    """The ranks with the smaller tensors have aborted, so only their peers' calls are known."""
    aborted = [state for state in states if state.overrun]
    callers = [(state, call) for state in states if (call := state.awaited) and call.signature]
    # The recorder counts an asynchronous call that failed as finished, before the script hears.
    callers = callers or [(s, s.calls[-1]) for s in states if s.calls and s.calls[-1].signature]
    if not (aborted and callers):
        return None
    state, call = callers[0]
    odd = aborted[0] if len(aborted) < len(callers) else state
    theirs = (
        f"{name_ranks([state.rank for state in aborted], most=4)} called "
        f"{aborted[0].inside or 'it'} with smaller tensors{_at(aborted[0].place)}, and aborted"
    )
    return _disagreement(call, [_account(callers), theirs], odd, odd.place, states)


def _account(party: Sequence[tuple[RankState, Call]]) -> str:
    call = party[0][1]
    ranks = name_ranks([state.rank for state, _ in party], most=4)
    return f"{ranks} called {call.operation}({call.tensors}){_at(call.place)}"


def _at(place: str) -> str:
    return f" at {place}" if place else ""


def _describe(parties: _Parties, states: Sequence[RankState]) -> Cause:
    # The odd ones are the fewest. Of two alike, they are not rank 0's.
    # Ranks that aborted on too much data have no recorder, and side with the smallest tensors.
    smallest = min(parties, key=lambda signature: (len(signature), signature))
    sizes = {signature: len(party) for signature, party in parties.items()}
    sizes[smallest] += sum(state.overrun for state in states)
    order = sorted(parties, key=lambda key: (sizes[key], -min(s.rank for s, _ in parties[key])))
    ordered = [parties[signature] for signature in order]
    odd, call = min(ordered[0], key=lambda member: member[0].rank)
    accounts = [_account(party) for party in (*ordered[:-1][: _MOST_PARTIES - 1], ordered[-1])]
    return _disagreement(call, accounts, odd, call.place or odd.place, states)


def _disagreement(
    call: Call, accounts: Sequence[str], odd: RankState, place: str, states: Sequence[RankState]
) -> Cause:
    return Cause(
        f"Ranks disagree on collective #{call.number}{name_group(call)}: "
        f"{'; '.join(accounts[:-1])}, but {accounts[-1]}.",
        odd.host,
        odd.rank,
        place,
        advice=_ADVICE,
        detail=grouped_stacks(states),
        retry=True,
    )
