"""The coordinator is one pure function, `advance`, which every host runs on each event.

The first host is the leader, and every other host has a link to it. If the hosts share their fate,
their reports go to the leader's `Controller`, and its decisions come back to all of them. If they
do not, each host has a controller of its own, and the leader only repeats the first cause. Either
way, the leader explains a rendezvous that cannot complete.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from trainlaunch.coordinator.controller import CAUSE_PATIENCE, Controller, Decisions, PhaseReports
from trainlaunch.coordinator.events import (
    AwaitingExit,
    AwaitingJoin,
    CannotListen,
    Connect,
    Event,
    FailedElsewhere,
    Finish,
    Heard,
    HostConfig,
    Leave,
    LinkEnd,
    LinkEnded,
    LinkOpened,
    LookForExceptions,
    Order,
    OutcomeWritten,
    Restarting,
    Send,
    SetTimer,
    Started,
    StopRequested,
    Timer,
    TimerRang,
    Unwinding,
)
from trainlaunch.coordinator.messages import (
    Begin,
    Decision,
    Done,
    End,
    Failed,
    Finished,
    Halt,
    Message,
    Registrations,
    RendezvousWarning,
    Report,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.phases import JOIN, LAUNCH, RESET, Phase
from trainlaunch.coordinator.registry import Registry
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.diagnose.rendezvous import Member
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.diagnose.wording import name_hosts

_JOIN_REMINDER = 10.0
_NETWORK_ADVICE = (
    "Look in that host's log, and check that the security group or firewall lets the hosts reach "
    "each other."
)

Orders = Iterator[Order]


class Status(Enum):
    RUNNING = auto()
    # This host's own failure is secondary, and another host may be about to report the cause.
    AWAITING_CAUSE = auto()
    FINISHING = auto()
    AWAITING_EXIT = auto()
    LEFT = auto()


@dataclass
class State:
    """Only `advance` changes a state, and in a shallow copy, so its collections are immutable."""

    config: HostConfig
    registry: Registry
    # It is None while the leader decides for this host, and once the job has ended.
    controller: Controller | None
    status: Status = Status.RUNNING
    # Messages for the leader wait in `unsent` while there is no link to it.
    is_linked: bool = False
    unsent: tuple[Message, ...] = ()
    is_join_overdue: bool = False

    phase: Phase = field(default_factory=Phase)
    # If the leader is lost, this phase's halt and reports are given to a new controller.
    halted_by: Cause | None = None
    reported: tuple[Trouble | Done, ...] = ()
    # This is the verdict of the latest launch, and in the end that of the job.
    verdict: Verdict = field(default_factory=Verdict)
    failed_attempts: tuple[Verdict, ...] = ()
    stop: str = ""

    # The rest matters only to hosts that end by themselves.
    first_cause: Cause | None = None
    registrations: tuple[Registration, ...] = ()
    rendezvous_warnings: tuple[str, ...] = ()
    # With `exits_together`, the leader waits for the others, and they wait for the leader.
    awaited: frozenset[str] = frozenset()

    @classmethod
    def initial(cls, config: HostConfig) -> "State":
        registry, others = Registry(config), frozenset(config.hosts[1:])
        if not config.shares_fate:
            awaited = others if config.is_leader else frozenset([config.leader])
            return cls(config, registry, Controller(config), awaited=awaited)
        if config.is_leader:
            return cls(config, registry, Controller(config, len(config.hosts), absent=others))
        return cls(config, registry, None)

    @property
    def is_running(self) -> bool:
        return self.status is Status.RUNNING

    @property
    def follows_leader(self) -> bool:
        return self.is_running and not self.controller

    @property
    def is_training(self) -> bool:
        """Unlike `Phase.is_training`, this is true only while the script itself is launched."""
        return self.is_running and self.phase.name == LAUNCH and self.phase.is_training

    @property
    def is_ending(self) -> bool:
        has_failed = any(isinstance(report, Trouble) for report in self.reported)
        return bool(self.stop or self.halted_by or has_failed)


def advance(state: State, event: Event) -> tuple[State, list[Order]]:
    state = copy(state)
    state.registry = copy(state.registry)
    state.controller = state.controller and state.controller.copy()
    return state, list(_react(state, event))


def _react(state: State, event: Event) -> Orders:
    config = state.config
    match event:
        case Heard(host, message):
            yield from _hear(state, host, message)
        case Started():
            yield SetTimer(Timer.JOIN_DEADLINE, state.phase.number, config.settings.join_timeout)
            yield Begin(state.phase)
        case StopRequested(signal):
            if not state.stop:
                stop = Stop(f"{signal} on {config.host}", signal)
                yield from _obey(state, stop)
                yield from _tell_controller(state, stop)
        case TimerRang(Timer.REGISTRATIONS_BATCH | Timer.RENDEZVOUS as timer, attempt):
            if attempt == state.registry.attempt:
                yield from _review_rendezvous(state, timer)
        case TimerRang(timer, phase):
            if phase == state.phase.number:
                yield from _ring(state, timer)
        case LinkOpened(host):
            yield from _note_link(state, host)
        case LinkEnded():
            yield from _note_lost_link(state, event)
        case CannotListen(cause):
            if config.shares_fate:  # Hosts that end by themselves can do without a channel.
                yield from _report(state, Trouble(state.phase.number, cause))
        case Unwinding(cause):
            yield from _share_failure(state, cause)
        case Registrations(attempt, ranks):
            if state.is_training and attempt == state.phase.attempt:
                state.registrations = ranks
                yield from _register(state)
        case OutcomeWritten():
            yield from _prepare_to_leave(state)
        case _:
            yield from _report(state, event)
    if state.phase.name == JOIN and state.is_running:
        yield from _give_up_joining_if_due(state)


def _hear(state: State, host: str, message: Message) -> Orders:
    match message:
        case Registrations(attempt, ranks):
            if attempt == state.registry.attempt:
                yield from state.registry.note(host, ranks)
        case RendezvousWarning(text):
            state.rendezvous_warnings += (text,)
            yield message
        case Failed(cause):
            yield from _hear_of_failure(state, cause)
        case Finished():
            yield from _stop_awaiting(state, host)
        case _ if state.follows_leader and isinstance(message, Decision):
            yield from _obey(state, message)
        case _ if state.config.shares_fate and state.controller:
            if isinstance(message, Report | Stop):
                yield from _announce(state, state.controller.hear(host, message))


def _ring(state: State, timer: Timer) -> Orders:
    match timer, state.status:
        case Timer.JOIN_DEADLINE, _:
            state.is_join_overdue = True
        case Timer.JOIN_REMINDER, Status.RUNNING if missing := _missing(state):
            yield AwaitingJoin(missing)
        case Timer.CAUSE_BEFORE_VERDICT, Status.AWAITING_CAUSE:
            yield from _finish(state)
        case Timer.OTHER_HOSTS, Status.AWAITING_EXIT:
            yield from _leave(state)
        case _ if state.controller:
            yield from _announce(state, state.controller.ring(timer))


# Reports go to the controller, and decisions come back.


def _report(state: State, report: Report) -> Orders:
    if report.phase != state.phase.number or not state.is_running:
        return
    if isinstance(report, Trouble | Done):
        state.reported += (report,)
    if isinstance(report, Trouble):
        yield from _share_failure(state, report.cause)
    has_resolved_names = isinstance(report, Done) and state.phase.name == JOIN
    if has_resolved_names and len(state.config.hosts) > 1 and not state.is_ending:
        yield Connect()
        yield SetTimer(Timer.JOIN_REMINDER, state.phase.number, _JOIN_REMINDER)
    yield from _tell_controller(state, report)


def _tell_controller(state: State, report: Report | Stop) -> Orders:
    if state.controller:
        yield from _announce(state, state.controller.hear(state.config.host, report))
    elif state.is_running:
        yield from _tell_leader(state, report)


def _tell_leader(state: State, message: Message) -> Orders:
    if state.config.is_leader:
        yield from _hear(state, state.config.host, message)
    elif state.is_linked:
        yield Send(message)
    else:
        state.unsent += (message,)


def _announce(state: State, decisions: Decisions) -> Orders:
    config = state.config
    has_followers = config.is_leader and config.shares_fate and len(config.hosts) > 1
    # Collect all decisions first, as obeying one may call the controller again.
    for decision in list(decisions):
        if isinstance(decision, SetTimer):
            yield decision
            continue
        if has_followers and isinstance(decision, Begin):
            yield Send(replace(decision, facts={config.host: decision.facts.get(config.host, {})}))
        elif has_followers:
            yield Send(decision)
        yield from _obey(state, decision)


def _obey(state: State, decision: Decision) -> Orders:
    match decision:
        case Begin(phase):
            if phase.number > state.phase.number:
                yield from _begin(state, decision)
        case End(verdict):
            yield from _end(state, verdict)
        case Stop(by):
            if not state.stop:
                state.stop = by
                yield decision
                yield from _cut_short(state)
            if state.status is Status.AWAITING_EXIT:
                yield from _leave(state)
        case _ if decision.phase != state.phase.number:
            pass
        case Halt(_, cause):
            if cause and not state.halted_by:
                state.halted_by = cause
                yield from _cut_short(state)
                yield from _tell_of_failure_elsewhere(state, cause)
        case _:
            yield decision


def _begin(state: State, begin: Begin) -> Orders:
    phase = begin.phase
    if phase.name == RESET and phase.attempt > 1:
        state.failed_attempts += (begin.verdict,)
        state.registry = Registry(state.config, phase.attempt)
        yield Restarting(begin.verdict, state.phase)
    state.phase, state.verdict = phase, begin.verdict
    state.halted_by, state.reported = None, ()
    yield begin
    if state.stop:
        yield from _cut_short(state)
    cause = state.first_cause
    if phase.name == RESET and phase.is_before_training and cause and not cause.is_secondary:
        yield from _tell_controller(state, Trouble(phase.number, cause))


def _cut_short(state: State) -> Orders:
    if state.is_running and not state.phase.follows_launch:
        yield Halt(state.phase.number, state.halted_by)


def _tell_of_failure_elsewhere(state: State, cause: Cause) -> Orders:
    """Ranks may take long to end, so the log tells of the failure before there is a verdict."""
    config = state.config
    is_together = config.shares_fate and (config.is_leader or state.follows_leader)
    is_news = cause.host != config.host and not (cause.is_secondary or cause.hung)
    if is_together and is_news and state.phase.name == LAUNCH:
        yield FailedElsewhere(cause)


# Hosts join, and may be lost.


def _missing(state: State) -> tuple[str, ...]:
    """Return the hosts that this one needs, and has no link to yet."""
    if state.controller:
        return tuple(host for host in state.config.hosts if host in state.controller.absent)
    return () if state.is_linked else (state.config.leader,)


def _give_up_joining_if_due(state: State) -> Orders:
    # Until it is done, the supervisor waits for names to resolve, and says itself which did not.
    if not any(isinstance(report, Done) for report in state.reported):
        return
    if state.is_join_overdue and not state.is_ending and (missing := _missing(state)):
        timeout = state.config.settings.join_timeout
        text = f"{name_hosts(missing)} did not join the job within join_timeout ({timeout:g} s)."
        cause = Cause(text, missing[0], advice=_NETWORK_ADVICE)
        yield from _report(state, Trouble(state.phase.number, cause))
    if state.follows_leader and not state.is_linked and state.is_ending:
        yield from _go_on_alone(state, None)


def _note_link(state: State, host: str) -> Orders:
    if not state.config.is_leader:
        # Done goes last, or the leader would end the phase before it heard that this host gave up.
        yield from map(Send, sorted(state.unsent, key=lambda it: isinstance(it, Done)))
        state.is_linked, state.unsent = True, ()
        yield from _register_anew(state)
    elif not state.config.shares_fate:
        if state.first_cause:
            yield Send(Failed(state.first_cause), host)
    elif state.controller:
        state.controller.absent -= {host}
    else:
        yield Send(End(state.verdict), host)


def _note_lost_link(state: State, end: LinkEnded) -> Orders:
    state.is_linked = False
    if not state.config.shares_fate:
        yield from _stop_awaiting(state, end.host)
        if not state.config.is_leader:
            yield from _register_anew(state)
    elif state.follows_leader:
        yield from _go_on_alone(state, _lost_host(end, state.config))
    elif state.controller:
        yield from _announce(state, state.controller.lose(end.host, _lost_host(end, state.config)))


def _lost_host(end: LinkEnded, config: HostConfig) -> Cause:
    host, how, timeout = end.host, end.how, config.settings.host_timeout
    # A host that was frozen wakes up to a closed link. The fault is its own, and not the peer's.
    if how in (LinkEnd.CLOSED, LinkEnd.SILENT) and end.own_silence > timeout:
        host, how = config.host, LinkEnd.SILENT
    why = {
        LinkEnd.GOODBYE: "it left before the job's end",
        LinkEnd.CLOSED: "its supervisor ended without a word",
        LinkEnd.SILENT: f"it was silent for longer than host_timeout ({timeout:g} s)",
        LinkEnd.GARBLED: "it sent a malformed or oversized message",
    }[how]
    return Cause(f"Lost the host {host}: {why}.", host, advice=_NETWORK_ADVICE)


def _go_on_alone(state: State, loss: Cause | None) -> Orders:
    """Without its leader, a host ends the attempt by itself, and launches nothing more."""
    troubles = [report.cause for report in state.reported if isinstance(report, Trouble)]
    # A script that gave only an exit code may have done so because the leader's ranks were gone.
    earlier = [*filter(None, [state.halted_by]), *(it for it in troubles if not it.gave_up)]
    state.controller = controller = Controller(
        state.config,
        size=2 if loss else 1,
        phase=state.phase,
        reports=PhaseReports(tuple(earlier), is_halted=bool(state.halted_by)),
        stop=state.stop,
        verdict=state.verdict,
    )
    if loss:
        yield from _announce(state, controller.lose(state.config.leader, loss))
    for report in state.reported:
        yield from _tell_controller(state, report)


# The leader explains a rendezvous that cannot complete.


def _register(state: State) -> Orders:
    if state.is_linked:
        yield Send(Registrations(state.registry.attempt, state.registrations))
    else:
        yield from state.registry.note(state.config.host, state.registrations)


def _register_anew(state: State) -> Orders:
    """The link to the leader has opened or ended, so another registry looks after these ranks."""
    state.registry = Registry(state.config, state.registry.attempt)
    if state.registrations and state.is_training:
        yield from _register(state)


def _review_rendezvous(state: State, timer: Timer) -> Orders:
    config = state.config
    # Ranks keep their registrations when they end, and would then seem to be waiting still.
    may_wait = state.is_training and not state.is_ending
    others_may_wait = config.is_leader and not (config.shares_fate or state.stop)
    for order in list(state.registry.review(timer)):
        if isinstance(order, SetTimer):
            yield order
        elif order.is_final or may_wait or others_may_wait:
            yield Send(order)
            yield from _hear(state, config.host, order)


# Hosts that end by themselves still hear the first cause.


def _share_failure(state: State, cause: Cause) -> Orders:
    if not state.config.shares_fate:
        yield from _tell_leader(state, Failed(cause))


def _hear_of_failure(state: State, cause: Cause) -> Orders:
    config, known = state.config, state.first_cause
    if config.is_leader and cause.is_secondary:
        # torch's timeout for a rendezvous may be shorter than our patience.
        yield from _review_rendezvous(state, Timer.RENDEZVOUS)
    if known and (cause.is_secondary or not known.is_secondary):
        return
    state.first_cause = cause
    if config.is_leader:
        yield Send(Failed(cause))
    if cause.is_secondary:
        yield LookForExceptions()
    elif state.status is Status.AWAITING_CAUSE:
        yield from _finish(state)
    elif cause.host != config.host and state.phase.is_before_training:
        # The programs of a stage wait for each other, so this host cannot end its own.
        yield from _tell_controller(state, Trouble(state.phase.number, cause))
    elif cause.host != config.host:
        yield FailedElsewhere(cause)


def _with_news(state: State) -> Verdict:
    """Add to this host's own verdict what it has heard from the leader."""
    verdict, cause, first = state.verdict, state.verdict.cause, state.first_cause
    if not cause:
        return verdict
    if cause.is_secondary and first and not first.is_secondary:
        cause = first
    news = []
    if any(Member(state.config.host, it).waits for it in state.registrations):
        known = f"{cause.headline} {cause.advice}".lower()
        news = [text for text in state.rendezvous_warnings if text.lower() not in known]
    return replace(verdict, cause=cause, aftermath=" ".join((*news, verdict.aftermath)).strip())


# The job ends.


def _end(state: State, verdict: Verdict) -> Orders:
    state.controller, state.verdict = None, verdict
    cause = None if state.config.shares_fate else _with_news(state).cause
    if cause and cause.is_secondary:
        state.status = Status.AWAITING_CAUSE
        yield SetTimer(Timer.CAUSE_BEFORE_VERDICT, state.phase.number, CAUSE_PATIENCE)
        return
    yield from _finish(state)
    if cause:  # A rank's exit code can fail the launch with no Trouble before it.
        yield from _share_failure(state, cause)


def _finish(state: State) -> Orders:
    state.status = Status.FINISHING
    if not state.config.shares_fate:
        state.verdict = _with_news(state)
    yield Finish(state.verdict, state.phase, state.failed_attempts)


def _prepare_to_leave(state: State) -> Orders:
    config = state.config
    if config.exits_together and state.awaited and state.verdict.completed and not state.stop:
        yield from _tell_leader(state, Finished())
        state.status = Status.AWAITING_EXIT
        yield AwaitingExit()
        yield SetTimer(Timer.OTHER_HOSTS, state.phase.number, config.settings.linger)
    else:
        yield from _leave(state)


def _stop_awaiting(state: State, host: str) -> Orders:
    state.awaited -= {host}
    if state.status is Status.AWAITING_EXIT and not state.awaited:
        yield from _leave(state)


def _leave(state: State) -> Orders:
    state.status = Status.LEFT
    yield Leave()
