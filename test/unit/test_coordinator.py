"""The coordinator's rules, one ordering of events at a time. `test_simulation` tries the rest."""

import pytest

from trainlaunch.coordinator import orders
from trainlaunch.coordinator.course import END_ENGINE, LAUNCH, LINGER, MEET, PREPARE, Outline
from trainlaunch.coordinator.events import (
    CannotListen,
    Ending,
    Heard,
    LinkEnded,
    LinkOpened,
    Started,
    StopRequested,
    Tidied,
    Timer,
    TimerRang,
)
from trainlaunch.coordinator.machine import advance
from trainlaunch.coordinator.messages import Begin, Done, Gone, Halt, Trouble
from trainlaunch.coordinator.state import Phase, State
from trainlaunch.coordinator.terms import Terms
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.job.settings import Settings

TRAIN = Outline("train", restartable=True)
PREFLIGHT = Outline("preflight", is_training=False)
CRASH = Cause("ValueError", "b", 1, exit_code=42, retry=True)
VICTIM = Cause("Connection closed", "a", 0, is_secondary=True, retry=True)


class Job:
    """Hosts a, b and c, whose messages arrive at once."""

    def __init__(self, *, hosts="abc", shares_fate=True, exits_together=False, **settings):
        terms = (tuple(hosts), Settings(**settings), shares_fate, exits_together)
        self.states = {host: State.initial(Terms(host, *terms)) for host in hosts}
        self.given = {host: [] for host in hosts}
        self.linked = set()
        for host in hosts:
            self.tell(host, Started())

    def tell(self, host, event):
        pending = [(host, event)]
        for host, event in pending:
            self.states[host], given = advance(self.states[host], event)
            self.given[host] += given
            for send in (order for order in given if isinstance(order, orders.Send)):
                peers = self.linked if host == "a" else {"a"} if host in self.linked else ()
                pending += [(p, Heard(host, send.message)) for p in peers if send.to in (None, p)]

    def link(self, host):
        self.linked.add(host)
        self.tell("a", LinkOpened(host))
        self.tell(host, LinkOpened("a"))

    def report(self, host, kind, *values, **fields):
        self.tell(host, kind(self.states[host].step.number, *values, **fields))

    def ring(self, host, timer):
        self.tell(host, TimerRang(timer, self.states[host].step.number))

    def done(self, hosts=None, **fields):
        for host in hosts or self.states:
            self.report(host, Done, **fields)

    def run_to(self, task, course=(TRAIN,)):
        if not self.linked:
            self.done()
            for host in list(self.states)[1:]:
                self.link(host)
        while (step := self.states["a"].step).task != task:
            self.done(course=course if step.task == PREPARE else ())
        return self

    def orders(self, host, kind):
        return [order for order in self.given[host] if isinstance(order, kind)]

    def verdict(self, host):
        (finish,) = self.orders(host, orders.Finish)
        return finish.verdict

    def clear_up(self, hosts=None):
        for _ in (LAUNCH, LINGER, END_ENGINE):
            self.done(hosts)


def test_all_hosts_take_the_same_numbered_steps():
    mpi = Outline("train", before=("keys",), after=("sweep",))
    job = Job().run_to("sweep", (PREFLIGHT, mpi))
    job.done()
    attempt = [MEET, LAUNCH, LINGER, END_ENGINE]
    tasks = ["join", PREPARE, *attempt, MEET, "keys", *attempt[1:], "sweep"]
    for host in "abc":
        steps = [(order.step.number, order.step.task) for order in job.orders(host, Begin)]
        assert steps == list(enumerate(tasks))
        assert job.verdict(host).completed


def test_the_leader_gets_all_facts_and_the_others_only_its_own():
    job = Job().run_to(MEET)
    for host in "abc":
        job.done(host, facts={"key": host})
    assert job.orders("a", Begin)[-1].facts == {host: {"key": host} for host in "abc"}
    assert job.orders("c", Begin)[-1].facts == {"a": {"key": "a"}}


def test_a_late_message_does_not_halt_the_next_attempt():
    job = Job(max_restarts=1).run_to(LAUNCH)
    late = Trouble(job.states["b"].step.number, CRASH)
    job.tell("b", late)
    job.clear_up()
    job.run_to(LAUNCH)
    for host, event in (("b", late), ("a", Heard("b", late)), ("c", Heard("a", Halt(3, CRASH)))):
        job.tell(host, event)
    job.tell("a", TimerRang(Timer.PATIENCE, late.step))
    job.clear_up()
    for host in "abc":
        assert len(job.orders(host, Halt)) == 1
        assert job.verdict(host).completed


def test_a_secondary_failure_waits_a_moment_for_its_cause():
    job = Job().run_to(LAUNCH)
    job.report("a", Trouble, VICTIM)
    assert not job.orders("c", Halt)
    job.report("b", Trouble, CRASH)
    job.ring("a", Timer.PATIENCE)
    assert [halt.cause for halt in job.orders("c", Halt)] == [CRASH]
    assert job.orders("c", orders.FailedElsewhere) == [orders.FailedElsewhere(CRASH)]
    assert not job.orders("b", orders.FailedElsewhere)


def test_ranks_that_are_gone_are_passed_on_together_and_only_after_a_halt():
    job = Job().run_to(LAUNCH)
    job.report("a", Gone, ended=(0,))
    assert not [o for o in job.orders("a", orders.SetTimer) if o.timer is Timer.GONE_BATCH]
    job.report("b", Trouble, CRASH)
    job.report("b", Gone, ended=(1,))
    job.ring("a", Timer.GONE_BATCH)
    assert [gone.ended for gone in job.orders("c", Gone)] == [(0, 1)]


@pytest.mark.parametrize("task", [LAUNCH, LINGER, END_ENGINE])
def test_a_host_that_loses_its_leader_ends_with_the_first_cause(task):
    job = Job(max_restarts=3).run_to(LAUNCH)
    job.report("b", Trouble, CRASH)
    job.run_to(task).linked.remove("c")
    job.tell("c", LinkEnded("a", Ending.CLOSED))
    assert job.states["c"].phase is Phase.LEADERLESS
    job.clear_up("c")
    verdict = job.verdict("c")
    assert (verdict.exit_code, verdict.cause) == (42, CRASH)
    assert verdict.aftermath == "Then: Lost the host a: its supervisor ended without a word."


@pytest.mark.parametrize(("gave_up", "blamed"), [(False, "b"), (True, "a")])
def test_its_own_exception_counts_though_the_leader_never_heard_of_it(gave_up, blamed):
    job = Job().run_to(LAUNCH)
    job.linked.remove("b")
    job.report("b", Trouble, Cause("It failed", "b", 1, gave_up=gave_up))
    job.tell("b", LinkEnded("a", Ending.SILENT))
    job.clear_up("b")
    assert job.verdict("b").cause.host == blamed


@pytest.mark.parametrize(("own_silence", "blamed"), [(0, "b"), (7.5, "b"), (8.1, "a"), (99, "a")])
def test_a_host_that_was_frozen_blames_itself(own_silence, blamed):
    job = Job(host_timeout=8).run_to(LAUNCH)
    job.linked.remove("b")
    job.tell("a", LinkEnded("b", Ending.CLOSED, own_silence))
    job.clear_up("ac")
    assert job.verdict("a") == job.verdict("c")
    assert job.verdict("a").cause.host == blamed


def test_a_host_that_says_goodbye_in_mid_step_is_not_waited_for():
    job = Job(hosts="ab").run_to(PREPARE)
    job.done("a")
    job.report("b", Trouble, CRASH)
    job.tell("a", LinkEnded("b", Ending.GOODBYE))
    assert job.verdict("a").exit_code == 42


def test_a_host_that_leaves_without_a_cause_is_no_success():
    job = Job(hosts="ab").run_to(LAUNCH)
    job.tell("a", LinkEnded("b", Ending.GOODBYE))
    job.clear_up("a")
    assert job.verdict("a").cause.headline == "Lost the host b: it left before the job's end."


def test_a_rank_that_fails_without_a_cause_is_no_success():
    job = Job(hosts="a").run_to(LAUNCH)
    job.done(exits=(RankExit(0, "a", 3),))
    job.clear_up()
    assert job.verdict("a").exit_code == 3


@pytest.mark.parametrize(("course", "code"), [((TRAIN,), 0), ((PREFLIGHT, TRAIN), 1)])
def test_only_the_trainings_success_outlasts_a_lost_host(course, code):
    job = Job(hosts="ab").run_to(LINGER, course)
    job.tell("a", LinkEnded("b", Ending.SILENT))
    job.clear_up("a")
    assert job.verdict("a").exit_code == code


def test_a_stop_between_two_launches_begins_no_other():
    job = Job().run_to(LINGER, (PREFLIGHT, TRAIN))
    job.tell("c", StopRequested("SIGTERM"))
    job.clear_up()
    for host in "abc":
        assert (job.verdict(host).exit_code, job.verdict(host).stop) == (143, "SIGTERM on c")
        assert job.states[host].step.outline == PREFLIGHT


def test_hosts_that_have_planned_differently_do_not_launch():
    job = Job().run_to(PREPARE)
    job.done("ab", course=(TRAIN,))
    job.done("c", course=(PREFLIGHT, TRAIN))
    assert job.verdict("b").cause.headline == (
        "c has planned other launches (preflight, train) than the leader (train)."
    )


def test_the_join_deadline_waits_for_names_and_then_names_the_absent():
    job = Job(join_timeout=3)
    for host in "ac":
        job.ring(host, Timer.JOIN_DEADLINE)
    job.done("b")
    job.link("b")
    assert not job.orders("a", orders.Finish)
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
    assert job.orders("a", orders.AwaitingHosts) == [orders.AwaitingHosts(("c",))]
    assert [len(job.orders(host, orders.AwaitingLeader)) for host in "bc"] == [0, 1]


@pytest.mark.parametrize("shares_fate", [True, False])
def test_a_port_in_use_fails_only_hosts_that_need_the_channel(shares_fate):
    job = Job(shares_fate=shares_fate)
    job.done("a")
    job.tell("a", CannotListen(Cause("In use", "a")))
    assert bool(job.orders("a", orders.Finish)) == shares_fate


def test_hosts_that_do_not_share_their_fate_only_hear_of_a_failure():
    job = Job(shares_fate=False).run_to(LAUNCH)
    job.report("b", Trouble, CRASH)
    job.tell("a", StopRequested("SIGTERM"))
    job.clear_up("bc")
    assert job.orders("c", orders.FailedElsewhere) == [orders.FailedElsewhere(CRASH)]
    assert (job.verdict("b").exit_code, job.verdict("c").completed) == (42, True)


@pytest.mark.parametrize("answered", [True, False])
def test_such_a_host_asks_for_the_cause_behind_its_secondary_failure(answered):
    job = Job(shares_fate=False).run_to(LAUNCH)
    job.report("a", Trouble, VICTIM)
    job.clear_up("a")
    assert job.states["a"].phase is Phase.CONSULTING
    assert job.orders("b", orders.LookForExceptions)
    if answered:
        job.report("b", Trouble, CRASH)
    job.ring("a", Timer.NEIGHBOURS_ANSWER)
    assert job.verdict("a").cause == (CRASH if answered else VICTIM)


def test_before_the_training_even_such_hosts_fail_together():
    job = Job(shares_fate=False).run_to(LAUNCH, (PREFLIGHT, TRAIN))
    job.report("b", Trouble, CRASH)
    assert [halt.cause for halt in job.orders("c", Halt)] == [CRASH]


def test_where_all_exit_together_a_finished_host_waits_for_the_others():
    job = Job(shares_fate=False, exits_together=True).run_to(LAUNCH)
    job.clear_up()
    for host in "ab":
        job.tell(host, Tidied())
    assert [job.states[host].phase for host in "ab"] == [Phase.AWAITING_NEIGHBOURS] * 2
    job.tell("a", LinkEnded("c", Ending.CLOSED))
    assert [job.states[host].phase for host in "ab"] == [Phase.LEFT] * 2
