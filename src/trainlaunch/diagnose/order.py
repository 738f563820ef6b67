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
        return None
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


def _describe(parties: _Parties, states: Sequence[RankState]) -> Cause:
    # The odd ones are the fewest. Of two alike, they are not rank 0's.
    ordered = sorted(parties.values(), key=lambda p: (len(p), -min(s.rank for s, _ in p)))
    odd, call = min(ordered[0], key=lambda member: member[0].rank)
    accounts = []
    for party in (*ordered[:-1][: _MOST_PARTIES - 1], ordered[-1]):
        theirs = party[0][1]
        at = f" at {theirs.place}" if theirs.place else ""
        ranks = name_ranks([state.rank for state, _ in party], most=4)
        accounts.append(f"{ranks} called {theirs.operation}({theirs.tensors}){at}")
    return Cause(
        f"Ranks disagree on collective #{call.number}{name_group(call)}: "
        f"{'; '.join(accounts[:-1])}, but {accounts[-1]}.",
        odd.host,
        odd.rank,
        call.place or odd.place,
        advice=_ADVICE,
        detail=grouped_stacks(states),
        retry=True,
    )
