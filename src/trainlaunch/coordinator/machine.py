"""The coordinator: one pure function, which every host runs. It has no socket, clock or task.

Here is what any host does. What only the leader does is in `leader.py`, and a leader's own host
hears its decisions as the others do.
"""

from collections.abc import Iterator
from dataclasses import replace

from trainlaunch.coordinator import claiming, faults
from trainlaunch.coordinator.course import JOIN, LAUNCH, MEET
from trainlaunch.coordinator.events import (
    CannotListen,
    Event,
    Heard,
    LinkEnded,
    LinkOpened,
    Started,
    StopRequested,
    Tidied,
    Timer,
    TimerRang,
    Unwinding,
)
from trainlaunch.coordinator.leader import Leader, Rulings, Tally
from trainlaunch.coordinator.messages import (
    Begin,
    CauseWanted,
    Decision,
    Done,
    End,
    Finished,
    FirstCause,
    Halt,
    Message,
    News,
    Registrations,
    Report,
    Stop,
    Trouble,
    Unite,
    Unmet,
    Withdrawal,
)
from trainlaunch.coordinator.neighbours import Spread
from trainlaunch.coordinator.orders import (
    AwaitingHosts,
    AwaitingLeader,
    AwaitingNeighbours,
    Dial,
    FailedElsewhere,
    Finish,
    Leave,
    Listen,
    LookForExceptions,
    Order,
    Restarting,
    Send,
    SetTimer,
    StayedApart,
)
from trainlaunch.coordinator.state import Phase, State
from trainlaunch.coordinator.uniting import Screened, go_on_without
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import Verdict

_JOIN_REMINDER = 10.0
_NEIGHBOURS_ANSWER = 2.0

Orders = Iterator[Order]


def advance(state: State, event: Event) -> tuple[State, list[Order]]:
    state = state.copy()
    return state, list(_react(state, event))


def _react(state: State, event: Event) -> Orders:
    match event:
        case Heard(host, message):
            yield from _hear(state, host, message)
        case Started():
            yield SetTimer(
                Timer.JOIN_DEADLINE, state.step.number, state.terms.settings.join_timeout
            )
            yield Begin(state.step)
        case StopRequested(signal):
            stop = Stop(f"{signal} on {state.terms.host}", signal)
            if not state.stop:
                yield from _heed(state, stop)
                yield from _tell_leader(state, stop)
        case TimerRang(Timer.REGISTRATIONS_BATCH | Timer.RENDEZVOUS as timer, step):
            yield from claiming.review(state, timer, step)
            if state.candidate and state.roll and state.roll.shows_one_world(state.step.number):
                yield from _unite(state, Unite(state.step.number))
        case TimerRang(timer, step):
            if step == state.step.number:
                yield from _ring(state, timer)
        case LinkOpened(host):
            yield from _greet(state, host)
        case LinkEnded():
            yield from _part(state, event)
        case CannotListen(cause):
            if not state.neighbours:  # For them, the job is as good without a channel.
                yield from _report(state, Trouble(state.step.number, cause))
        case Unwinding(cause):
            if state.neighbours:
                yield from _spread(state, state.neighbours.share(cause))
        case Registrations():
            yield from claiming.report(state, event)
        case Tidied():
            yield from _prepare_to_leave(state)
        case _:
            yield from _report(state, event)
    if state.step.task == JOIN and state.phase.takes_steps:
        yield from _give_up_joining_if_due(state)


# From the agent to the leader


def _report(state: State, report: Report) -> Orders:
    if report.step != state.step.number or not state.phase.takes_steps:
        return
    if isinstance(report, Trouble) and report.cause.timed_out:
        yield from claiming.review_after_failure(state)
    if isinstance(report, Trouble | Done):
        state.reported += (report,)
    if isinstance(report, Trouble) and state.neighbours:
        yield from _spread(state, state.neighbours.share(report.cause))
    if isinstance(report, Done) and state.step.task == JOIN and not state.is_ending:
        yield from _connect(state)
    yield from _tell_leader(state, report)


def _tell_leader(state: State, report: Report | Stop) -> Orders:
    if state.candidate and state.is_training:
        yield from _pass_on(state, state.candidate.screen(report))
    elif state.leader:
        yield from _announce(state, state.leader.hear(state.terms.host, report))
    elif state.phase is Phase.FOLLOWING:
        yield Send(report)


def _hear(state: State, host: str, message: Message) -> Orders:
    if isinstance(message, Registrations):
        yield from claiming.hear(state, host, message)
    elif isinstance(message, Unmet):
        yield from claiming.tell(state, message)
    elif isinstance(message, Unite):
        yield from _unite(state, message)
    elif isinstance(message, Withdrawal):
        yield from _hear_withdrawal(state, host, message)
    elif state.neighbours:
        if isinstance(message, News):
            yield from _spread(state, state.neighbours.hear(host, message))
    elif state.phase is Phase.FOLLOWING and isinstance(message, Decision):
        yield from _heed(state, message)
    elif state.leader and isinstance(message, Report | Stop):
        yield from _announce(state, state.leader.hear(host, message))


# From the leader to the agent


def _announce(state: State, rulings: Rulings) -> Orders:
    host = state.terms.host
    has_followers = state.phase is Phase.LEADING and state.leader and state.leader.size > 1
    # The leader ends its turn first, as heeding a decision may give it more to hear.
    for ruling in list(rulings):
        if isinstance(ruling, SetTimer):
            yield ruling
            continue
        if has_followers and isinstance(ruling, Begin):
            yield Send(replace(ruling, facts={host: ruling.facts.get(host, {})}))
        elif has_followers:
            yield Send(ruling)
        yield from _heed(state, ruling)


def _heed(state: State, decision: Decision) -> Orders:
    match decision:
        case Begin(step):
            if step.number > state.step.number:
                yield from _begin(state, decision)
        case End(verdict):
            yield from _end(state, verdict)
        case Stop(by):
            if not state.stop:
                state.stop = by
                yield decision
                yield from _cut_short(state)
            if state.phase is Phase.AWAITING_NEIGHBOURS:
                yield from _leave(state)
        case _ if decision.step != state.step.number:
            pass
        case Halt(_, cause):
            if cause and not state.halted_by:
                state.halted_by = cause
                yield from _cut_short(state)
                yield from _tell_of_failure_elsewhere(state, cause)
        case _:
            yield decision


def _begin(state: State, begin: Begin) -> Orders:
    step = begin.step
    if step.task == MEET and step.attempt > 1:
        state.failed_attempts += (begin.verdict,)
        yield Restarting(begin.verdict, state.step)
    state.step, state.verdict = step, begin.verdict
    state.halted_by, state.told_of, state.reported = None, None, ()
    claiming.begin_step(state)
    yield begin
    if state.stop:
        yield from _cut_short(state)
    if step.task == MEET and step.is_before_training and state.neighbours:
        yield from _fail_with_neighbour(state, state.neighbours.cause)


def _cut_short(state: State) -> Orders:
    if state.phase.takes_steps and not state.step.follows_launch:
        yield Halt(state.step.number, state.halted_by)


def _tell_of_failure_elsewhere(state: State, cause: Cause) -> Orders:
    """Ranks may take long to end, so the log tells of it before the verdict."""
    is_news = cause.host != state.terms.host and not (cause.is_secondary or cause.hung)
    linked = state.phase is not Phase.LEADERLESS and not state.neighbours
    if is_news and linked and state.step.task == LAUNCH and cause != state.told_of:
        yield FailedElsewhere(cause)


def _ring(state: State, timer: Timer) -> Orders:
    match timer, state.phase:
        case Timer.JOIN_DEADLINE, _:
            state.join_overdue = True
        case Timer.JOIN_REMINDER, Phase.SEEKING_LEADER:
            yield AwaitingLeader(state.terms.hosts[0])
        case Timer.JOIN_REMINDER, Phase.LEADING if missing := _missing(state):
            yield AwaitingHosts(missing)
        case Timer.NEIGHBOURS_ANSWER, Phase.CONSULTING:
            yield from _finish(state)
        case Timer.NEIGHBOURS_FINISH, Phase.AWAITING_NEIGHBOURS:
            yield from _leave(state)
        case Timer.UNITING, _:
            yield from _stay_apart(state)
        case _ if state.leader:
            yield from _announce(state, state.leader.ring(timer))


# Membership


def _connect(state: State) -> Orders:
    terms = state.terms
    if len(terms.hosts) > 1:
        yield Listen() if terms.is_first else Dial(patient=not terms.shares_fate)
        yield SetTimer(Timer.JOIN_REMINDER, state.step.number, _JOIN_REMINDER)


def _missing(state: State) -> tuple[str, ...]:
    if state.phase is Phase.SEEKING_LEADER:
        return state.terms.hosts[:1]
    absent = state.leader.absent if state.leader else frozenset()
    return tuple(host for host in state.terms.hosts if host in absent)


def _give_up_joining_if_due(state: State) -> Orders:
    # Until then the agent waits for names to resolve, and says itself which did not.
    if not state.is_done:
        return
    if state.join_overdue and not state.is_ending and (missing := _missing(state)):
        cause = faults.never_joined(missing, state.terms)
        yield from _report(state, Trouble(state.step.number, cause))
    if state.phase is Phase.SEEKING_LEADER and state.is_ending:
        yield from _go_on_alone(state, None)


def _greet(state: State, host: str) -> Orders:
    if state.neighbours:
        yield from _spread(state, state.neighbours.greet(host))
        yield from claiming.relink(state, linked=True)
    elif host == state.terms.hosts[0]:
        if state.phase is Phase.SEEKING_LEADER:
            state.phase = Phase.FOLLOWING
        yield from map(Send, _said_so_far(state))
    elif state.leader:
        state.leader.admit(host)
    else:
        yield Send(End(state.verdict), host)


def _part(state: State, end: LinkEnded) -> Orders:
    if state.neighbours:
        yield from _spread(state, state.neighbours.hear(end.host, Finished()))
        yield from _stay_apart(state)
        yield from claiming.relink(state, linked=False)
    elif state.phase is Phase.FOLLOWING:
        yield from _go_on_alone(state, faults.lost_host(end, state.terms))
    elif state.leader and end.host not in state.withdrawn:
        yield from _announce(state, state.leader.lose(end.host, faults.lost_host(end, state.terms)))


def _said_so_far(state: State) -> tuple[Report | Stop, ...]:
    """Done goes last, or the leader would end the step before it heard that this host gave up."""
    reports = sorted(state.reported, key=lambda report: isinstance(report, Done))
    return (*([Stop(state.stop)] if state.stop else []), *reports)


def _go_on_alone(state: State, loss: Cause | None) -> Orders:
    """Lead itself to the end of the attempt, from what it knows of the present step."""
    troubles = [report.cause for report in state.reported if isinstance(report, Trouble)]
    # A script that only gave up may have done so because the leader's ranks were gone.
    earlier = [*filter(None, [state.halted_by]), *(c for c in troubles if not c.gave_up)]
    state.phase = Phase.LEADERLESS
    state.leader = leader = Leader(
        state.terms,
        size=2 if loss else 1,
        step=state.step,
        tally=Tally(tuple(earlier), halted=bool(state.halted_by)),
        stop=state.stop,
        verdict=state.verdict,
    )
    if loss:
        yield from _announce(state, leader.lose(state.terms.hosts[0], loss))
    for report in state.reported:
        yield from _tell_leader(state, report)


# Hosts that do not share their fate


def _spread(state: State, spread: Spread) -> Orders:
    for item in list(spread):
        match item, state.phase:
            case Send() as send, _:
                yield send
            case CauseWanted(), _:
                yield LookForExceptions()
                yield from claiming.review_after_failure(state)
            case Finished(), Phase.AWAITING_NEIGHBOURS:
                yield from _leave(state)
            case FirstCause(cause), Phase.CONSULTING:
                state.verdict = replace(state.verdict, cause=cause)
                yield from _finish(state)
            case FirstCause(cause), _ if cause.host != state.terms.host:
                if state.step.is_before_training:
                    yield from _fail_with_neighbour(state, cause)
                else:
                    state.told_of = cause
                    yield FailedElsewhere(cause)


def _fail_with_neighbour(state: State, cause: Cause | None) -> Orders:
    """Before the training, even these hosts run programs that wait for each other."""
    if cause:
        yield from _tell_leader(state, Trouble(state.step.number, cause))


# From neighbours to a leader and its followers


def _pass_on(state: State, screened: Screened) -> Orders:
    for item in list(screened):
        if isinstance(item, SetTimer):
            yield item
        elif isinstance(item, Withdrawal):
            yield from () if state.terms.is_first else [Send(item)]
        elif state.leader:
            yield from _announce(state, state.leader.hear(state.terms.host, item))


def _stay_apart(state: State) -> Orders:
    if state.candidate:
        yield from _pass_on(state, state.candidate.give_up())


def _unite(state: State, unite: Unite) -> Orders:
    terms, candidate, own = state.terms, state.candidate, state.leader
    if not (candidate and candidate.may_unite and own and unite.step == state.step.number):
        return
    state.neighbours = state.candidate = None
    if terms.is_first:
        state.leader = Leader(terms, len(terms.hosts), step=state.step, course=own.course)
        yield Send(unite)
    else:
        state.phase, state.leader = Phase.FOLLOWING, None
    yield unite
    for report in candidate.replay:
        yield from _tell_leader(state, report)


def _hear_withdrawal(state: State, host: str, withdrawal: Withdrawal) -> Orders:
    if state.neighbours:
        yield from _stay_apart(state)
    elif state.leader and host not in state.withdrawn:
        state.withdrawn |= {host}
        yield from _announce(state, go_on_without(state.leader, host, withdrawal))


# The end


def _end(state: State, verdict: Verdict) -> Orders:
    state.leader, state.verdict = None, verdict
    cause, neighbours = verdict.cause, state.neighbours
    if not (cause and neighbours):
        yield from _finish(state)
    elif not cause.is_secondary:
        yield from _finish(state)
        yield from _spread(state, neighbours.share(cause))
    elif neighbours.cause:
        state.verdict = replace(verdict, cause=neighbours.cause)
        yield from _finish(state)
    else:
        state.phase = Phase.CONSULTING
        yield SetTimer(Timer.NEIGHBOURS_ANSWER, state.step.number, _NEIGHBOURS_ANSWER)


def _finish(state: State) -> Orders:
    state.phase = Phase.FINISHING
    if state.candidate and state.step.is_training:
        yield StayedApart()
    state.verdict = claiming.explained(state)
    yield Finish(state.verdict, state.step, state.failed_attempts)


def _prepare_to_leave(state: State) -> Orders:
    if neighbours := state.neighbours:
        yield from _spread(state, neighbours.say(Finished()))
        waits = state.terms.exits_together and state.verdict.completed and not state.stop
        if waits and not neighbours.all_finished:
            state.phase = Phase.AWAITING_NEIGHBOURS
            yield AwaitingNeighbours()
            yield SetTimer(Timer.NEIGHBOURS_FINISH, state.step.number, state.terms.settings.linger)
            return
    yield from _leave(state)


def _leave(state: State) -> Orders:
    state.phase = Phase.LEFT
    yield Leave()
