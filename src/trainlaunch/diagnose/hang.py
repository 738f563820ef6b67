"""Explains a hang, or a failure in which every rank blames another, from all ranks' states.

The explanations are tried in order: ranks that disagree on a collective, a stopped process, a
rendezvous that cannot complete, and a rank that has not arrived. `waits.py` finds the last.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import DEFAULT_GROUP, Call, RankState
from trainlaunch.diagnose.rendezvous import (
    Member,
    ObstacleKind,
    find_obstacles,
    hosts_training_alone,
)
from trainlaunch.diagnose.waits import Holdup, Wait, Waits, awaited
from trainlaunch.diagnose.wording import grouped_stacks, name_ranks

# `RankState.inside` has this value for a rank that waits in a runtime such as Neuron's.
OUTSIDE_TORCH = "a collective"
_STATES = {
    "exited": "It has already exited, with code 0. Every rank must make every call of its group.",
    "stopped": "Its process is stopped, by SIGSTOP or a debugger.",
    "holds the GIL": "It is blocked in native code that holds the GIL.",
}
_NETWORK = "Check the network between the hosts, and that each send has its recv."
_CONNECTING = "NCCL has finished no call yet, so it is probably still connecting the ranks."
_SECURITY_GROUP = (
    "Check NCCL_SOCKET_IFNAME, and that the security group or firewall allows all traffic among "
    "the hosts. For EFA, a security group must allow it both from and to itself."
)
_NCCL_DEBUG = "NCCL_DEBUG=INFO shows how far NCCL gets."
_NO_PROBE = "Without the probe, it is not known where the ranks stand."
_STUCK_DEVICE = "A GPU or a link has probably failed."
_SAME_ORDER = "All ranks of a group must call the same collectives, in one order, on like tensors."
_STOP_TOGETHER = (
    "A signal finds the ranks at different points, so its handler should only set a flag that they "
    "agree on after a step. docs/frameworks.md shows how."
)
_SAVE_FASTER = "If it was saving, save faster or less."
_MOST_PARTIES = 3

# A party is the ranks that made one call alike. The key is the call's signature.
_Parties = dict[str, list[tuple[RankState, Call]]]


def explain_hang(states: Sequence[RankState], lead: str) -> Cause:
    """`lead` opens the message, as in "No progress for 300 s"."""
    states = _one_world(states)
    if cause := _find_culprit(states, lead):
        return cause
    running = [state for state in states if state.state != "exited"] or list(states)
    if all(state.state == "unknown" for state in running) and len(states) > 1:
        return _blame_nobody(f"{lead}.", states, _NO_PROBE)
    waits = Waits(states)
    if len(states) == 1 and (lone := states[0]).place and not awaited(lone):
        return _blame(lone, f"{lead}: rank {lone.rank} is at {lone.place}.", states)
    if wait := waits.complete():
        everyone = all(map(awaited, running))
        finding = "every rank is waiting, " if everyone else "no rank is missing, yet "
        finding += _who_waits(wait)
        suspects, advice = wait.ranks, _when_all_came(wait, states)
    else:
        done = [state.rank for state in states if state.state == "exited"]
        finding = f"{name_ranks(done, most=4)} finished, and no other" if done else "no"
        finding += " rank is in a collective that torch records"
        suspects = [state for state in running if not state.held_up] or running
        advice = _unrecorded([state for state in running if state.held_up])
    # Ranks that wait for one other look alike, so the one with the rarest stack is the best lead.
    alike = Counter(state.stack for state in suspects)
    first = {state.stack: state for state in reversed(suspects)}
    odd, *others = sorted(first.values(), key=lambda state: (alike[state.stack], -state.rank))
    is_tie = bool(others) and alike[others[0].stack] == alike[odd.stack]
    # In a tie, either rank may be waiting for the other, for example through a file.
    if is_tie and not wait and odd.place and others[0].place:
        places = ", and ".join(f"rank {it.rank} is at {it.place}" for it in (others[0], odd))
        return _blame_nobody(f"{lead}: {finding}: {places}.", states, advice)
    return _blame(odd, f"{lead}: {finding}.", states, advice)


def behind_secondary(secondary: Cause, states: Sequence[RankState]) -> Cause | None:
    """Find the cause when ranks have only complained of each other."""
    states = sorted(_one_world(states, secondary.host), key=lambda state: state.rank)
    if secondary.timed_out:
        by_runtime = any(state.inside == OUTSIDE_TORCH for state in states)
        whose = "The runtime's" if by_runtime else "torch's own"
        found = _find_culprit(states, f"{whose} timeout ran out")
    else:
        # When a connection just broke, a rank that had not arrived yet is not at fault.
        found = (
            find_misorder(states)
            or _find_unmet(states, "The rendezvous failed", overdue=False)
            or _find_absent(states, "A rank left", only_exited=True)
        )
    if found is None:
        return None
    seen = f"What rank {secondary.rank} saw: {secondary.headline}"
    return replace(
        found, detail=f"{found.detail}\n\n{seen}", exit_code=secondary.exit_code
    ).cleaned(str)


def where_late(states: Sequence[RankState]) -> str:
    """Say what the ranks were doing when `stop_grace` ran out, and what would help."""
    states = _one_world(states)
    late = [state for state in states if state.state not in ("exited", "failed") and state.place]
    if late and (misorder := find_misorder(late)):
        return f"{misorder.headline} {_STOP_TOGETHER}"
    busy = [state for state in late if not awaited(state)]
    notes = [f"rank {state.rank} is at {state.place}" for state in busy[:1]]
    notes += [_who_waits(wait) for wait in Waits(late).current[:2]]
    return f"Shortly before that: {', and '.join(notes)}. " * bool(notes) + _SAVE_FASTER


def with_cleanup(cause: Cause, states: Sequence[RankState], *, inferred: bool) -> Cause:
    """Add the exception that a rank was cleaning up after to the cause's advice.

    Only the rank at fault counts, unless the cause was `inferred` from the states of all ranks.
    """
    busy = [state for state in states if state.handling and (inferred or state.rank == cause.rank)]
    if not (busy and (inferred or cause.unwinding or cause.gave_up)):
        return cause
    state = min(busy, key=lambda state: (state.rank != cause.rank, state.rank))
    if not cause.unwinding:
        note = f"Rank {state.rank} was handling {state.handling}."
    elif calls := awaited(state):
        note = f"Its clean-up then blocked in {_name(calls[0])} at {state.place}."
    else:
        note = f"It was still cleaning up, at {state.place}, when the attempt ended."
    return replace(cause, advice=f"{note} {cause.advice}".strip())


def find_misorder(states: Sequence[RankState]) -> Cause | None:
    """Find the first collective on which the ranks of a group disagree."""
    if refusals := [(state, state.refused) for state in states if state.refused]:
        parties: _Parties = defaultdict(list)
        for state, call in refusals:
            parties[call.signature].append((state, call))
        return _describe_parties(parties, states) if len(parties) > 1 else None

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
    return _describe_parties(parties, states)


def _one_world(states: Sequence[RankState], host: str = "") -> list[RankState]:
    """Keep the ranks that train with those of `host`, or else with the first that is still there.

    Hosts that share their fate may each have a process group of their own. Their ranks then have
    the same numbers, and their collectives have nothing to do with each other.
    """
    members = [Member(state.host, state.registration) for state in states if state.registration]
    alone = hosts_training_alone(members)
    host = host or next((state.host for state in states if state.state != "exited"), "")
    kept = [it for it in states if it.host == host or not alone & {it.host, host}]
    return kept or list(states)


def _find_culprit(states: Sequence[RankState], lead: str) -> Cause | None:
    return (
        find_misorder(states)
        or _find_stopped(states, lead)
        or _find_unmet(states, lead, overdue=True)
        or _find_absent(states, lead)
    )


def _find_unmet(states: Sequence[RankState], lead: str, *, overdue: bool) -> Cause | None:
    """Explain why ranks are stuck in a rendezvous. Several of them may have the same number."""
    members = [Member(state.host, state.registration) for state in states if state.registration]
    waiting = [
        state
        for state in states
        if state.registration and Member(state.host, state.registration).waits
    ]
    obstacles = find_obstacles(members, overdue=overdue) if waiting else []
    if not obstacles:
        return None
    first, *others = obstacles
    is_late = first.kind is ObstacleKind.MISSING
    came = {member.place.rank for member in members if member.place.stage != "assigned"}
    # If the missing rank is running, its line says the most.
    if is_late and (absent := _find_absent(states, lead)) and absent.rank not in came:
        return replace(absent, advice=f"{first.text} {absent.advice}".strip())
    advice = " ".join(filter(None, (first.advice, *(other.text for other in others))))
    cause = _blame(waiting[-1], f"{lead}: {first.finding}.", states)
    return replace(cause, advice=advice, retry=is_late)


def _find_stopped(states: Sequence[RankState], lead: str) -> Cause | None:
    """Blame a stopped process, which holds the others up even if it has reached their call."""
    stopped = [state for state in states if state.state == "stopped"]
    if not stopped:
        return None
    ranks = name_ranks([state.rank for state in stopped], most=4)
    finding = f"{ranks} {'is' if len(stopped) == 1 else 'are'} stopped"
    if waits := Waits([state for state in states if state.state != "stopped"]).current:
        finding += f", and {_who_waits(waits[0])}"
    return _blame(stopped[0], f"{lead}: {finding}.", states)


def _find_absent(
    states: Sequence[RankState], lead: str, *, only_exited: bool = False
) -> Cause | None:
    waits = Waits(states)
    holdup = waits.absent(only_exited=only_exited)
    if not (holdup or only_exited):
        if lagging := waits.lagging():
            return _blame_lagging(lagging, lead, states)
        # A rank that waits elsewhere is itself held up, so it is blamed only in a deadlock.
        holdup = None if waits.complete() else waits.circular()
    if not holdup:
        return None
    ranks = name_ranks([state.rank for state in holdup.by], most=4)
    headline = f"{lead}: {ranks} did not arrive, and {_who_waits(holdup.wait)}."
    return _blame(holdup.by[0], headline, states)


def _blame_lagging(lagging: Holdup, lead: str, states: Sequence[RankState]) -> Cause:
    ranks = name_ranks([state.rank for state in lagging.by], most=4)
    headline = f"{lead}: {ranks} did not finish a collective that the other ranks in it finished."
    return _blame(lagging.by[0], headline, states, _STUCK_DEVICE)


def _when_all_came(wait: Wait, states: Sequence[RankState]) -> str:
    """Give advice for a call that every rank has reached, and that still does not finish."""
    connects = all(state.connects for state in states)
    if not (connects or wait.call.is_nccl or (wait.ranks[0].uses_nccl and not wait.call.stream)):
        return _NETWORK
    suspects = states if connects or not wait.call.stream else wait.ranks
    spans_hosts = wait.call.peer is not None or len({state.host for state in suspects}) > 1
    if connects:
        return " ".join((_CONNECTING, *[_SECURITY_GROUP] * spans_hosts, _NCCL_DEBUG))
    notes = ["A GPU may be stuck in earlier work, or the network may have failed."]
    if spans_hosts and not wait.call.stream:
        notes.append(f"If this is its group's first call: {_SECURITY_GROUP}")
    return " ".join((*notes, _NCCL_DEBUG))


def _unrecorded(held_up: Sequence[RankState]) -> str:
    if not held_up:
        return ""
    ranks = name_ranks([state.rank for state in held_up], most=4).capitalize()
    return f"{ranks} may be waiting for one that it does not record, at {held_up[0].place}."


def _blame(
    culprit: RankState, headline: str, states: Sequence[RankState], advice: str = ""
) -> Cause:
    advice = " ".join(filter(None, (advice, _condition(culprit))))
    detail = grouped_stacks(states)
    return Cause(headline, culprit.host, culprit.rank, culprit.place, advice, detail, retry=True)


def _blame_nobody(headline: str, states: Sequence[RankState], advice: str) -> Cause:
    return Cause(headline, states[0].host, None, "", advice, grouped_stacks(states), retry=True)


def _who_waits(wait: Wait) -> str:
    ranks = name_ranks([state.rank for state in wait.ranks], most=4)
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    return f"{ranks} {verb} in {_name(wait.call)}{_at(wait.call.place)}"


def _name(call: Call) -> str:
    return (
        f"{call.operation} #{call.number}{_name_group(call)}" if call.signature else call.operation
    )


def _condition(state: RankState) -> str:
    notes = [_STATES.get(state.state, "")]
    if calls := awaited(state):
        notes.append(f"Rank {state.rank} is in {' and '.join(map(_name, calls[:2]))}.")
    notes += [f"One of its workers is at {worker}." for worker in state.workers[:2]]
    return " ".join(filter(None, notes))


def _name_group(call: Call) -> str:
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
    return _disagreement(call, [_who_called(callers), theirs], odd, odd.place, states)


def _who_called(party: Sequence[tuple[RankState, Call]]) -> str:
    call = party[0][1]
    ranks = name_ranks([state.rank for state, _ in party], most=4)
    return f"{ranks} called {call.operation}({call.tensors}){_at(call.place)}"


def _at(place: str) -> str:
    return f" at {place}" if place else ""


def _describe_parties(parties: _Parties, states: Sequence[RankState]) -> Cause:
    """Blame the smallest party. In a tie, the party with the lowest rank is taken to be right."""
    # Ranks that aborted on too much data left no calls. They count with the smallest tensors.
    smallest = min(parties, key=lambda signature: (len(signature), signature))
    sizes = {signature: len(party) for signature, party in parties.items()}
    sizes[smallest] += sum(state.overrun for state in states)
    order = sorted(parties, key=lambda key: (sizes[key], -min(s.rank for s, _ in parties[key])))
    ordered = [parties[signature] for signature in order]
    odd, call = min(ordered[0], key=lambda member: member[0].rank)
    accounts = [_who_called(party) for party in (*ordered[:-1][: _MOST_PARTIES - 1], ordered[-1])]
    return _disagreement(call, accounts, odd, call.place or odd.place, states)


def _disagreement(
    call: Call, accounts: Sequence[str], odd: RankState, place: str, states: Sequence[RankState]
) -> Cause:
    return Cause(
        f"Ranks disagree on collective #{call.number}{_name_group(call)}: "
        f"{'; '.join(accounts[:-1])}, but {accounts[-1]}.",
        odd.host,
        odd.rank,
        place,
        advice=_SAME_ORDER,
        detail=grouped_stacks(states),
        retry=True,
    )
