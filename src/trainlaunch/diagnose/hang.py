"""Names the rank that the others wait for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import DEFAULT_GROUP, Call, RankState
from trainlaunch.diagnose.misorder import find_misorder, name_group
from trainlaunch.diagnose.rendezvous import Kind, Seat, find_obstacles
from trainlaunch.diagnose.wording import grouped_stacks, name_ranks

_STATES = {
    "exited": "It has already exited, with code 0. Every rank must make every call of its group.",
    "stopped": "Its process is stopped, by SIGSTOP or a debugger.",
    "holds the GIL": "It is blocked in native code that holds the GIL.",
}


def explain_hang(states: Sequence[RankState], lead: str) -> Cause:
    """`lead` opens the message, as in "No progress for 300 s"."""
    if cause := _find_culprit(states, lead):
        return cause
    running = [state for state in states if state.state != "exited"] or list(states)
    waits = _waits(states)
    if waits:
        finding = f"every rank is waiting, {_who_waits(*waits[0])}"
        advice = "Check the network between the hosts, and that each send has its recv."
    else:
        finding, advice = "no rank is in a collective that torch records", ""
    # Ranks that spin in MPI look alike, so the one with the rarest stack is the best lead.
    alike: dict[tuple[str, ...], list[RankState]] = defaultdict(list)
    for state in running:
        alike[state.stack].append(state)
    odd = min(alike.values(), key=lambda same: (len(same), -same[0].rank))[0]
    return _blame(odd, f"{lead}: {finding}.", states, advice)


def behind_secondary(secondary: Cause, states: Sequence[RankState]) -> Cause | None:
    """Find the cause when ranks have only complained of each other."""
    states = sorted(states, key=lambda state: state.rank)
    if secondary.timed_out:
        found = _find_culprit(states, "torch's own timeout ran out")
    else:
        # When a connection just broke, a rank that had not arrived yet is not at fault.
        found = (
            find_misorder(states)
            or _find_unmet(states, "The rendezvous failed", overdue=False)
            or find_absent(states, "A rank left", only_exited=True)
        )
    if found is None:
        return None
    seen = f"What rank {secondary.rank} saw: {secondary.headline}"
    return replace(
        found, detail=f"{found.detail}\n\n{seen}", exit_code=secondary.exit_code
    ).cleaned(str)


def where_late(states: Sequence[RankState]) -> str:
    """What the ranks were doing when a stop's grace ran out."""
    late = [state for state in states if state.state not in ("exited", "failed") and state.place]
    if late and (misorder := find_misorder(late)):
        return misorder.headline
    waits = _waits(late)
    busy = [state for state in late if not _awaited(state)]
    notes = [f"rank {state.rank} is at {state.place}" for state in busy[:1]]
    notes += [_who_waits(*wait) for wait in waits[:2]]
    return f"Shortly before that: {', and '.join(notes)}." if notes else ""


def with_cleanup(cause: Cause, states: Sequence[RankState], *, inferred: bool) -> Cause:
    """Say what a rank was cleaning up after. An `inferred` cause rests on all ranks' states."""
    busy = [state for state in states if state.handling and (inferred or state.rank == cause.rank)]
    if not (busy and (inferred or cause.unwinding or cause.gave_up)):
        return cause
    state = min(busy, key=lambda state: (state.rank != cause.rank, state.rank))
    if not cause.unwinding:
        note = f"Rank {state.rank} was handling {state.handling}."
    elif call := _awaited(state):
        note = f"Its clean-up then blocked in {_name(call)} at {state.place}."
    else:
        note = f"It was still cleaning up, at {state.place}, when the attempt ended."
    return replace(cause, advice=f"{note} {cause.advice}".strip())


def _find_culprit(states: Sequence[RankState], lead: str) -> Cause | None:
    return (
        find_misorder(states)
        or _find_stopped(states, lead)
        or _find_unmet(states, lead, overdue=True)
        or find_absent(states, lead)
    )


def _find_unmet(states: Sequence[RankState], lead: str, *, overdue: bool) -> Cause | None:
    """Ranks that stand in a rendezvous. Several of them may have the same number."""
    seats = [Seat(state.host, state.claim) for state in states if state.claim]
    waiting = [state for state in states if state.claim and Seat(state.host, state.claim).waits]
    obstacles = find_obstacles(seats, overdue=overdue) if waiting else []
    if not obstacles:
        return None
    first, *others = obstacles
    is_late = first.kind is Kind.MISSING
    came = {seat.claim.rank for seat in seats if seat.claim.stage != "assigned"}
    # If the missing rank is running, its line says the most.
    if is_late and (absent := find_absent(states, lead)) and absent.rank not in came:
        return replace(absent, advice=f"{first.text} {absent.advice}".strip())
    advice = " ".join(filter(None, (first.advice, *(other.text for other in others))))
    cause = _blame(waiting[-1], f"{lead}: {first.finding}.", states)
    return replace(cause, advice=advice, retry=is_late)


def _find_stopped(states: Sequence[RankState], lead: str) -> Cause | None:
    """It holds the others up even if it has arrived, and it may run ahead once it is woken."""
    stopped = [state for state in states if state.state == "stopped"]
    if not stopped:
        return None
    ranks = name_ranks([state.rank for state in stopped], most=4)
    finding = f"{ranks} {'is' if len(stopped) == 1 else 'are'} stopped"
    if waits := _waits([state for state in states if state.state != "stopped"]):
        finding += f", and {_who_waits(*waits[0])}"
    return _blame(stopped[0], f"{lead}: {finding}.", states)


def find_absent(
    states: Sequence[RankState], lead: str, *, only_exited: bool = False
) -> Cause | None:
    waits = _waits(states)
    waiting_ranks = {state.rank for _, waiting in waits for state in waiting}
    free = [state for state in states if state.rank not in waiting_ranks]
    if only_exited:
        pools = [[state for state in free if state.state == "exited"]]
    else:
        # A rank that waits elsewhere is itself held up, so it is blamed only in a deadlock.
        pools = [free, list(states)]
    for pool in pools:
        for call, waiting in waits:
            there = {state.rank for state in waiting}
            absent = [state for state in pool if state.rank not in there and _owes(state, call)]
            if absent:
                # A rank that finished its own work is less suspect than one that is stuck.
                culprit = min(absent, key=lambda state: (state.state == "exited", state.rank))
                ranks = name_ranks([state.rank for state in absent], most=4)
                headline = f"{lead}: {ranks} did not arrive, and {_who_waits(call, waiting)}."
                return _blame(culprit, headline, states)
    return None


def _blame(
    culprit: RankState, headline: str, states: Sequence[RankState], advice: str = ""
) -> Cause:
    advice = " ".join(filter(None, (advice, _condition(culprit))))
    detail = grouped_stacks(states)
    return Cause(headline, culprit.host, culprit.rank, culprit.place, advice, detail, retry=True)


def _waits(states: Sequence[RankState]) -> list[tuple[Call, list[RankState]]]:
    """Each awaited call with the ranks in it, the most crowded first."""
    waits: dict[tuple[str, int, str], tuple[Call, list[RankState]]] = {}
    for state in states:
        if call := _awaited(state):
            key = (call.stream, call.number, call.operation)
            waits.setdefault(key, (call, []))[1].append(state)
    return sorted(waits.values(), key=lambda wait: -len(wait[1]))


def _awaited(state: RankState) -> Call | None:
    call = state.awaited
    if call and call.group:
        return call
    # Setting a group up, Gloo's send and recv, and waits under check_order show only in the stack.
    return Call("", 0, state.inside, place=state.place) if state.inside else None


def _owes(state: RankState, call: Call) -> bool:
    if not call.signature:
        return True
    unknown = not (state.groups or state.reached)
    member = unknown or call.group == DEFAULT_GROUP or call.group in state.groups
    return member and state.reached.get(call.stream, 0) < call.number


def _who_waits(call: Call, waiting: Sequence[RankState]) -> str:
    ranks = name_ranks([state.rank for state in waiting], most=4)
    verb = "waits" if len(waiting) == 1 else "wait"
    return f"{ranks} {verb} in {_name(call)}" + (f" at {call.place}" if call.place else "")


def _name(call: Call) -> str:
    return (
        f"{call.operation} #{call.number}{name_group(call)}" if call.signature else call.operation
    )


def _condition(state: RankState) -> str:
    notes = [_STATES.get(state.state, "")]
    if call := _awaited(state):
        notes.append(f"Rank {state.rank} is in {_name(call)}.")
    notes += [f"One of its workers is at {worker}." for worker in state.workers[:2]]
    return " ".join(filter(None, notes))
