"""The coordinator's rules, one ordering of events at a time. `test_simulation` tries the rest."""

from dataclasses import replace

import pytest

from trainlaunch.coordinator import events
from trainlaunch.coordinator.events import (
    CannotListen,
    Heard,
    HostConfig,
    LinkEnd,
    LinkEnded,
    LinkOpened,
    OutcomeWritten,
    Started,
    StopRequested,
    Timer,
    TimerRang,
)
from trainlaunch.coordinator.machine import State, Status, advance
from trainlaunch.coordinator.messages import (
    Begin,
    Done,
    Gone,
    Halt,
    Registrations,
    RendezvousWarning,
    Trouble,
)
from trainlaunch.coordinator.phases import (
    END_LAUNCHER,
    LAUNCH,
    LINGER,
    PREPARE,
    RESET,
    SHARE,
    Outline,
)
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.job.settings import Settings

TRAIN = Outline("train", restartable=True)
PREFLIGHT = Outline("preflight", is_training=False)
CRASH = Cause("ValueError", "b", 1, exit_code=42, retry=True)
VICTIM = Cause("Connection closed", "a", 0, is_secondary=True, retry=True)


class Job:
    """Hosts a, b and c, whose messages arrive at once."""

    def __init__(self, *, hosts="abc", shares_fate=True, exits_together=False, **settings):
        config = (tuple(hosts), Settings(**settings), shares_fate, exits_together)
        self.states = {host: State.initial(HostConfig(host, *config)) for host in hosts}
        self.given = {host: [] for host in hosts}
        self.linked = set()
        for host in hosts:
            self.tell(host, Started())

    def tell(self, host, event):
        pending = [(host, event)]
        for host, event in pending:
            self.states[host], given = advance(self.states[host], event)
            self.given[host] += given
            for send in (order for order in given if isinstance(order, events.Send)):
                peers = self.linked if host == "a" else {"a"} if host in self.linked else ()
                pending += [(p, Heard(host, send.message)) for p in peers if send.to in (None, p)]

    def link(self, host):
        self.linked.add(host)
        self.tell("a", LinkOpened(host))
        self.tell(host, LinkOpened("a"))

    def report(self, host, kind, *values, **fields):
        self.tell(host, kind(self.states[host].phase.number, *values, **fields))

    def ring(self, host, timer):
        self.tell(host, TimerRang(timer, self.states[host].phase.number))

    def register(self, ranks, stage="joined", address="a:7777"):
        for host, rank in ranks.items():
            place = Registration(rank, len(self.states), address, stage)
            self.tell(host, Registrations(self.states[host].phase.attempt, (place,)))

    def review(self, timer=Timer.REGISTRATIONS_BATCH, host="a"):
        self.tell(host, TimerRang(timer, self.states[host].registry.attempt))

    def done(self, hosts=None, **fields):
        for host in hosts or self.states:
            self.report(host, Done, **fields)

    def run_to(self, task, launches=(TRAIN,)):
        if not self.linked:
            self.done()
            for host in list(self.states)[1:]:
                self.link(host)
        while (phase := self.states["a"].phase).name != task:
            self.done(launches=launches if phase.name == PREPARE else ())
        return self

    def orders(self, host, kind):
        return [order for order in self.given[host] if isinstance(order, kind)]

    def verdict(self, host):
        (finish,) = self.orders(host, events.Finish)
        return finish.verdict

    def clear_up(self, hosts=None):
        for _ in (LAUNCH, LINGER, END_LAUNCHER):
            self.done(hosts)


def test_all_hosts_take_the_same_numbered_phases():
    mpi = Outline("train", before=("keys",), after=("sweep",))
    job = Job().run_to("sweep", (PREFLIGHT, mpi))
    job.done()
    attempt = [RESET, LAUNCH, LINGER, END_LAUNCHER]
    tasks = ["join", PREPARE, *attempt, RESET, "keys", *attempt[1:], "sweep"]
    for host in "abc":
        phases = [(order.phase.number, order.phase.name) for order in job.orders(host, Begin)]
        assert phases == list(enumerate(tasks))
        assert job.verdict(host).completed


def test_the_leader_gets_all_facts_and_the_others_only_its_own():
    job = Job().run_to(RESET)
    for host in "abc":
        job.done(host, facts={"key": host})
    assert job.orders("a", Begin)[-1].facts == {host: {"key": host} for host in "abc"}
    assert job.orders("c", Begin)[-1].facts == {"a": {"key": "a"}}


@pytest.mark.parametrize("fits", [True, False])
def test_a_restart_begins_only_once_the_checkpoints_are_shared(fits):
    job = Job(max_restarts=1).run_to(LAUNCH, (replace(TRAIN, shares_checkpoints=True),))
    job.report("b", Trouble, CRASH)
    job.run_to(SHARE)
    if not fits:
        job.report("a", Trouble, Cause("The link has broken.", "a", is_secondary=True))
        job.report("c", Trouble, Cause("No room.", "c", advice="Make some."))
    job.done()
    for host in "abc":
        assert len(job.orders(host, events.Restarting)) == fits
        assert job.states[host].phase.attempt == 1 + fits
        if not fits:
            verdict = job.verdict(host)
            assert (verdict.cause, verdict.exit_code) == (CRASH, 42)
            assert verdict.aftermath.endswith("share their checkpoints. No room. Make some.")


def test_a_late_message_does_not_halt_the_next_attempt():
    job = Job(max_restarts=1).run_to(LAUNCH)
    late = Trouble(job.states["b"].phase.number, CRASH)
    job.tell("b", late)
    job.clear_up()
    job.run_to(LAUNCH)
    for host, event in (("b", late), ("a", Heard("b", late)), ("c", Heard("a", Halt(3, CRASH)))):
        job.tell(host, event)
    job.tell("a", TimerRang(Timer.CAUSE_BEFORE_HALT, late.phase))
    job.clear_up()
    for host in "abc":
        assert len(job.orders(host, Halt)) == 1
        assert job.verdict(host).completed


def test_a_secondary_failure_waits_a_moment_for_its_cause():
    job = Job().run_to(LAUNCH)
    job.report("a", Trouble, VICTIM)
    assert not job.orders("c", Halt)
    job.report("b", Trouble, CRASH)
    job.ring("a", Timer.CAUSE_BEFORE_HALT)
    assert [halt.cause for halt in job.orders("c", Halt)] == [CRASH]
    assert job.orders("c", events.FailedElsewhere) == [events.FailedElsewhere(CRASH)]
    assert not job.orders("b", events.FailedElsewhere)


def test_ranks_that_are_gone_are_passed_on_together_and_only_after_a_halt():
    job = Job().run_to(LAUNCH)
    job.report("a", Gone, ended=(0,))
    assert not [o for o in job.orders("a", events.SetTimer) if o.timer is Timer.GONE_BATCH]
    job.report("b", Trouble, CRASH)
    job.report("b", Gone, ended=(1,))
    job.ring("a", Timer.GONE_BATCH)
    assert [gone.ended for gone in job.orders("c", Gone)] == [(0, 1)]


@pytest.mark.parametrize("task", [LAUNCH, LINGER, END_LAUNCHER])
def test_a_host_that_loses_its_leader_ends_with_the_first_cause(task):
    job = Job(max_restarts=3).run_to(LAUNCH)
    job.report("b", Trouble, CRASH)
    job.run_to(task).linked.remove("c")
    job.tell("c", LinkEnded("a", LinkEnd.CLOSED))
    assert not job.states["c"].follows_leader
    job.clear_up("c")
    verdict = job.verdict("c")
    assert (verdict.exit_code, verdict.cause) == (42, CRASH)
    assert verdict.aftermath == "Then: Lost the host a: its supervisor ended without a word."


@pytest.mark.parametrize(("gave_up", "blamed"), [(False, "b"), (True, "a")])
def test_its_own_exception_counts_though_the_leader_never_heard_of_it(gave_up, blamed):
    job = Job().run_to(LAUNCH)
    job.linked.remove("b")
    job.report("b", Trouble, Cause("It failed", "b", 1, gave_up=gave_up))
    job.tell("b", LinkEnded("a", LinkEnd.SILENT))
    job.clear_up("b")
    assert job.verdict("b").cause.host == blamed


@pytest.mark.parametrize(("own_silence", "blamed"), [(0, "b"), (7.5, "b"), (8.1, "a"), (99, "a")])
def test_a_host_that_was_frozen_blames_itself(own_silence, blamed):
    job = Job(host_timeout=8).run_to(LAUNCH)
    job.linked.remove("b")
    job.tell("a", LinkEnded("b", LinkEnd.CLOSED, own_silence))
    job.clear_up("ac")
    assert job.verdict("a") == job.verdict("c")
    assert job.verdict("a").cause.host == blamed


def test_a_host_that_says_goodbye_in_mid_phase_is_not_waited_for():
    job = Job(hosts="ab").run_to(PREPARE)
    job.done("a")
    job.report("b", Trouble, CRASH)
    job.tell("a", LinkEnded("b", LinkEnd.GOODBYE))
    assert job.verdict("a").exit_code == 42


def test_a_host_that_leaves_without_a_cause_is_no_success():
    job = Job(hosts="ab").run_to(LAUNCH)
    job.tell("a", LinkEnded("b", LinkEnd.GOODBYE))
    job.clear_up("a")
    assert job.verdict("a").cause.headline == "Lost the host b: it left before the job's end."


def test_a_rank_that_fails_without_a_cause_is_no_success():
    job = Job(hosts="a").run_to(LAUNCH)
    job.done(exits=(RankExit(0, "a", 3),))
    job.clear_up()
    assert job.verdict("a").exit_code == 3


@pytest.mark.parametrize(("launches", "code"), [((TRAIN,), 0), ((PREFLIGHT, TRAIN), 1)])
def test_only_the_trainings_success_outlasts_a_lost_host(launches, code):
    job = Job(hosts="ab").run_to(LINGER, launches)
    job.tell("a", LinkEnded("b", LinkEnd.SILENT))
    job.clear_up("a")
    assert job.verdict("a").exit_code == code


def test_a_stop_between_two_launches_begins_no_other():
    job = Job().run_to(LINGER, (PREFLIGHT, TRAIN))
    job.tell("c", StopRequested("SIGTERM"))
    job.clear_up()
    for host in "abc":
        assert (job.verdict(host).exit_code, job.verdict(host).stop) == (143, "SIGTERM on c")
        assert job.states[host].phase.outline == PREFLIGHT


def test_hosts_that_have_planned_differently_do_not_launch():
    job = Job().run_to(PREPARE)
    job.done("ab", launches=(TRAIN,))
    job.done("c", launches=(PREFLIGHT, TRAIN))
    assert job.verdict("b").cause.headline == (
        "c has planned other launches (preflight, train) than the leader (train)."
    )


def test_the_join_deadline_waits_for_names_and_then_names_the_absent():
    job = Job(join_timeout=3)
    for host in "ac":
        job.ring(host, Timer.JOIN_DEADLINE)
    job.done("b")
    job.link("b")
    assert not job.orders("a", events.Finish)
    job.done("ac")
    assert job.verdict("a") == job.verdict("b")
    assert job.verdict("b").cause.headline.startswith("c did not join the job within join_timeout")
    assert job.verdict("c").cause.headline.startswith("a did not join")


def test_the_log_is_told_who_is_awaited():
    job = Job()
    job.done()
    job.link("b")
    for host in "abc":
        job.ring(host, Timer.JOIN_REMINDER)
    assert job.orders("a", events.AwaitingJoin) == [events.AwaitingJoin(("c",))]
    assert [job.orders(host, events.AwaitingJoin) for host in "bc"] == [
        [],
        [events.AwaitingJoin(("a",))],
    ]


@pytest.mark.parametrize("shares_fate", [True, False])
def test_a_port_in_use_fails_only_hosts_that_need_the_channel(shares_fate):
    job = Job(shares_fate=shares_fate)
    job.done("a")
    job.tell("a", CannotListen(Cause("In use", "a")))
    assert bool(job.orders("a", events.Finish)) == shares_fate


def test_hosts_that_do_not_share_their_fate_only_hear_of_a_failure():
    job = Job(shares_fate=False).run_to(LAUNCH)
    job.report("b", Trouble, CRASH)
    job.tell("a", StopRequested("SIGTERM"))
    job.clear_up("bc")
    assert job.orders("c", events.FailedElsewhere) == [events.FailedElsewhere(CRASH)]
    assert (job.verdict("b").exit_code, job.verdict("c").completed) == (42, True)


@pytest.mark.parametrize("answered", [True, False])
def test_such_a_host_asks_for_the_cause_behind_its_secondary_failure(answered):
    job = Job(shares_fate=False).run_to(LAUNCH)
    job.report("a", Trouble, VICTIM)
    job.clear_up("a")
    assert job.states["a"].status is Status.AWAITING_CAUSE
    assert job.orders("b", events.LookForExceptions)
    if answered:
        job.report("b", Trouble, CRASH)
    job.ring("a", Timer.CAUSE_BEFORE_VERDICT)
    assert job.verdict("a").cause == (CRASH if answered else VICTIM)


def test_before_the_training_even_such_hosts_fail_together():
    job = Job(shares_fate=False).run_to(LAUNCH, (PREFLIGHT, TRAIN))
    job.report("b", Trouble, CRASH)
    assert [halt.cause for halt in job.orders("c", Halt)] == [CRASH]


def test_where_all_exit_together_a_finished_host_waits_for_the_others():
    job = Job(shares_fate=False, exits_together=True).run_to(LAUNCH)
    job.clear_up()
    for host in "ab":
        job.tell(host, OutcomeWritten())
    assert [job.states[host].status for host in "ab"] == [Status.AWAITING_EXIT] * 2
    job.tell("a", LinkEnded("c", LinkEnd.CLOSED))
    assert job.states["a"].status is Status.LEFT
    job.tell("b", LinkEnded("a", LinkEnd.GOODBYE))
    assert job.states["b"].status is Status.LEFT


def apart():
    return Job(shares_fate=False).run_to(LAUNCH)


def test_hosts_end_by_themselves_even_if_their_ranks_form_one_group():
    job = apart()
    job.register({"a": 0, "b": 1, "c": 2})
    job.review()
    job.report("b", Trouble, CRASH)
    job.clear_up()
    assert [job.verdict(host).exit_code for host in "abc"] == [0, 42, 0]


def test_a_host_that_joins_late_tells_and_hears_the_first_cause():
    job = Job(shares_fate=False)
    job.done()
    job.report("b", Trouble, CRASH)
    job.link("b")
    job.link("c")
    for host in "ac":
        assert job.orders(host, events.FailedElsewhere) == [events.FailedElsewhere(CRASH)]


def test_many_secondary_failures_cost_each_host_one_look():
    job = apart()
    for host in "abc":
        job.report(host, Trouble, replace(VICTIM, host=host))
    assert [len(job.orders(host, events.LookForExceptions)) for host in "abc"] == [1, 1, 1]


def test_a_restart_forgets_the_ranks_of_the_attempt_before():
    job = Job(max_restarts=1).run_to(LAUNCH)
    job.register({"a": 0}, "waiting")
    job.report("b", Trouble, CRASH)
    job.clear_up()
    job.run_to(LAUNCH).register({"b": 0}, "waiting")
    job.review()
    assert not job.orders("c", RendezvousWarning)


@pytest.mark.parametrize("shares_fate", [True, False])
def test_every_host_is_told_once_why_the_ranks_cannot_meet(shares_fate):
    job = Job(shares_fate=shares_fate).run_to(LAUNCH)
    for timer in (Timer.REGISTRATIONS_BATCH, Timer.RENDEZVOUS) * 2:
        job.register({"a": 0, "b": 0}, "waiting")
        job.review(timer)
    for host in "abc":
        twice, missing = job.orders(host, RendezvousWarning)
        assert twice.text.startswith("2 hosts (a, b) claim rank 0 of 3")
        assert missing.text.startswith("1 of 3 ranks came")
        assert not job.orders(host, Halt)


def test_registrations_cost_one_timer_however_many_hosts_make_them():
    job = Job(hosts=["a", *map(str, range(50))]).run_to(LAUNCH)
    job.register({host: rank for rank, host in enumerate(job.states)})
    timers = [order.timer for order in job.orders("a", events.SetTimer)]
    assert timers.count(Timer.REGISTRATIONS_BATCH) == 1


def test_a_lone_host_that_torch_gives_up_on_has_the_explanation_in_its_verdict():
    job = apart()
    job.register({"b": 1, "c": 2}, "waiting")
    job.review()
    job.report("b", Trouble, replace(VICTIM, host="b", timed_out=True))
    job.clear_up("b")
    job.ring("b", Timer.CAUSE_BEFORE_VERDICT)
    assert job.verdict("b").aftermath.startswith("2 of 3 ranks came")


def test_a_lone_host_explains_its_own_wait_once_the_first_host_has_left():
    job = apart()
    job.register({"b": 1}, "waiting")
    job.tell("b", LinkEnded("a", LinkEnd.GOODBYE))
    for timer in (Timer.REGISTRATIONS_BATCH, Timer.RENDEZVOUS):
        job.review(timer, "b")
    (unmet,) = job.orders("b", RendezvousWarning)
    assert "still waits for the rest of 3 ranks at a:7777, and a has ended" in unmet.text
