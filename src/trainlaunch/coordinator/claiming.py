"""Any host's part in a rendezvous: its claims go to the roll, and the findings to every log."""

from collections.abc import Iterator
from dataclasses import replace

from trainlaunch.coordinator.events import Timer
from trainlaunch.coordinator.messages import Registrations, Unmet
from trainlaunch.coordinator.orders import Order, Send, SetTimer
from trainlaunch.coordinator.roll import Roll
from trainlaunch.coordinator.state import State
from trainlaunch.diagnose.rendezvous import Seat, reaches_beyond
from trainlaunch.diagnose.verdict import Verdict

Orders = Iterator[Order]


def begin_step(state: State) -> None:
    if state.is_training:
        state.claims, state.unmet = None, ()
    if not state.neighbours:
        keeps_roll = state.is_training and state.terms.is_first
        state.roll = Roll(state.terms, state.step.number) if keeps_roll else None


def report(state: State, claims: Registrations) -> Orders:
    if claims.step != state.step.number or not state.is_training:
        return
    state.claims = claims
    if state.candidate:
        state.candidate.reaches_beyond = reaches_beyond(state.terms.host, claims.claims)
    if state.roll:
        yield from state.roll.note(state.terms.host, claims)
    else:
        yield Send(claims)


def hear(state: State, host: str, claims: Registrations) -> Orders:
    if state.roll and (state.neighbours or claims.step == state.step.number):
        yield from state.roll.note(host, claims)


def relink(state: State, *, linked: bool) -> Orders:
    """A neighbour's link has opened or ended."""
    if not state.terms.is_first:
        state.roll = None if linked else Roll(state.terms, state.step.number)
        if state.claims:
            yield from report(state, state.claims)


def review(state: State, timer: Timer, step: int) -> Orders:
    if not state.roll or step != state.roll.opened:
        return
    # Ranks keep their claims when they end, and so would seem to wait on.
    is_over = state.is_ending or not state.is_training
    is_for_others = state.neighbours and state.terms.is_first and not state.stop
    for item in list(state.roll.review(timer)):
        if isinstance(item, SetTimer):
            yield item
        elif item.is_final or is_for_others or not is_over:
            yield Send(item)
            yield from tell(state, item)


def review_after_failure(state: State) -> Orders:
    """torch's timeout may be shorter than our patience, and no leader sees all of these ranks."""
    if state.roll and state.terms.is_first and not _has_one_leader(state):
        yield from review(state, Timer.RENDEZVOUS, state.roll.opened)


def tell(state: State, unmet: Unmet) -> Orders:
    state.unmet += (unmet.text,)
    yield unmet


def explained(state: State) -> Verdict:
    """The verdict, and what was found of the rendezvous if this host's ranks failed in it."""
    verdict, claims = state.verdict, state.claims.claims if state.claims else ()
    waited = any(Seat(state.terms.host, claim).waits for claim in claims)
    if not (verdict.cause and waited) or _has_one_leader(state):
        return verdict
    known = f"{verdict.cause.headline} {verdict.cause.advice}".lower()
    news = [text for text in state.unmet if text.lower() not in known]
    return replace(verdict, aftermath=" ".join((*news, verdict.aftermath)).strip())


def _has_one_leader(state: State) -> bool:
    """Then all ranks are watched, and the verdict has drawn on their states."""
    terms = state.terms
    return terms.shares_fate or (terms.may_unite and not state.neighbours)
