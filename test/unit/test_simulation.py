"""Some seconds' worth of `scripts/simulate`, and proof that its invariants have teeth."""

import copy
from dataclasses import replace

import pytest
from simulation.invariants import breaches
from simulation.scenario import Scenario
from simulation.world import World

from trainlaunch.coordinator import machine
from trainlaunch.coordinator.controller import Controller
from trainlaunch.coordinator.events import Send
from trainlaunch.coordinator.messages import Halt
from trainlaunch.coordinator.registry import Registry


def play(seed, hosts=None):
    return breaches(World(Scenario.of(seed, hosts)).run())


def test_no_invariant_breaks():
    assert {seed: found for seed in range(300) if (found := play(seed))} == {}


def play_with_rendezvous(seed, hosts=None):
    return breaches(World(Scenario.with_rendezvous(seed, hosts)).run())


def test_nor_where_ranks_register():
    found = {seed: play_with_rendezvous(seed, 2 + seed % 3) for seed in range(800, 1500)}
    assert {seed: what for seed, what in found.items() if what} == {}


@pytest.mark.parametrize("seed", [12314, 16859, 22199])
def test_nor_when_a_link_opens_just_after_its_host_has_given_up(seed):
    assert play(seed) == {}


def test_advance_leaves_the_state_as_it_was_and_repeats_itself(monkeypatch):
    advance = machine.advance

    def checked(state, event):
        before = copy.deepcopy(state)
        result = advance(state, event)
        assert state == before
        assert advance(before, event) == result
        return result

    monkeypatch.setattr(machine, "advance", checked)
    for seed in range(30):
        play(seed, hosts=2)
        play_with_rendezvous(seed, hosts=2)


def seeds(plant, count):
    """All of them, from near the first that shows a rare fault."""
    first = {explain_only_the_first_stall: 480}.get(plant, 0)
    return [*range(first, count), *range(first)]


def restart_without_the_leader(monkeypatch):
    may_restart = Controller._may_restart
    monkeypatch.setattr(
        Controller, "_may_restart", lambda it: may_restart(replace(it, later_failure=None))
    )


def blame_the_peer_after_a_freeze(monkeypatch):
    lost_host = machine._lost_host
    monkeypatch.setattr(
        machine, "_lost_host", lambda end, config: lost_host(replace(end, own_silence=0), config)
    )


def explain_only_the_first_stall(monkeypatch):
    note_stall = Controller._note_stall

    def never_forget(controller, *report):
        explained = controller.reports.explained
        yield from note_stall(controller, *report)
        controller.reports.explained = max(explained, controller.reports.explained)

    monkeypatch.setattr(Controller, "_note_stall", never_forget)


def restart_after_a_stop(monkeypatch):
    may_restart = Controller._may_restart
    monkeypatch.setattr(Controller, "_may_restart", lambda it: may_restart(replace(it, stop="")))


def heed_late_messages(monkeypatch):
    report = machine._report
    monkeypatch.setattr(
        machine, "_report", lambda state, it: report(state, replace(it, phase=state.phase.number))
    )


def overlook_a_lost_host(monkeypatch):
    def lose(leader, host, _):
        leader.lost |= {host}
        return leader._conclude_if_all_done()

    monkeypatch.setattr(Controller, "lose", lose)


def wait_for_a_lost_host(monkeypatch):
    monkeypatch.setattr(Controller, "lose", lambda leader, _, cause: leader._note_trouble(cause))


@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (restart_without_the_leader, "no_host_restarts_alone"),
        (blame_the_peer_after_a_freeze, "a_lone_mishap_is_blamed_on_its_host"),
        (explain_only_the_first_stall, "an_undisturbed_job_does_what_its_script_says"),
        (restart_after_a_stop, "no_restart_after_a_stop"),
        (heed_late_messages, "orders_make_sense"),
        (overlook_a_lost_host, "no_success_unless_every_rank_succeeded"),
        (wait_for_a_lost_host, "every_live_host_ends"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, check):
    plant(monkeypatch)
    assert any(check in play(seed, hosts=3) for seed in seeds(plant, 1000))


def keep_a_failure_to_itself(monkeypatch):
    hear = machine._hear_of_failure
    monkeypatch.setattr(
        machine, "_hear_of_failure", lambda *it: (o for o in hear(*it) if not isinstance(o, Send))
    )


def halt_on_hearing_of_a_failure(monkeypatch):
    monkeypatch.setattr(machine, "FailedElsewhere", lambda cause: Halt(0, cause))


def repeat_every_warning(monkeypatch):
    review = Registry.review

    def forgetful(registry, timer):
        registry.warned_of = frozenset()
        return review(registry, timer)

    monkeypatch.setattr(Registry, "review", forgetful)


def wait_for_a_cause_for_ever(monkeypatch):
    monkeypatch.setattr(machine, "CAUSE_PATIENCE", 10**6)


@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (keep_a_failure_to_itself, "hosts_that_are_apart_hear_the_first_cause"),
        (halt_on_hearing_of_a_failure, "hosts_that_are_apart_only_share_news"),
        (repeat_every_warning, "the_rendezvous_is_explained_truly_and_once"),
        (wait_for_a_cause_for_ever, "every_live_host_ends"),
    ],
)
def test_so_is_one_among_hosts_that_end_by_themselves(monkeypatch, plant, check):
    plant(monkeypatch)
    assert any(check in play_with_rendezvous(seed, hosts=3) for seed in seeds(plant, 2000))
