"""Some seconds' worth of `scripts/simulate`, and proof that its invariants have teeth."""

import copy
from dataclasses import replace

import pytest
from simulation.invariants import breaches
from simulation.scenario import Scenario
from simulation.world import World

from trainlaunch.coordinator import faults, machine, roll, uniting
from trainlaunch.coordinator.leader import Leader
from trainlaunch.coordinator.stalls import Stalls


def play(seed, hosts=None):
    return breaches(World(Scenario.of(seed, hosts)).run())


def test_no_invariant_breaks():
    assert {seed: found for seed in range(300) if (found := play(seed))} == {}


def play_with_claims(seed, hosts=None):
    return breaches(World(Scenario.with_claims(seed, hosts)).run())


def test_nor_where_hosts_may_unite():
    worlds = (World(Scenario.with_claims(seed, 2 + seed % 3)).run() for seed in range(800, 1500))
    results = [(breaches(world), world.hosts[0]) for world in worlds]
    assert {seed: found for seed, (found, _) in enumerate(results) if found} == {}
    assert any(first.united_in and first.begun[-1].step.attempt > 1 for _, first in results)
    assert any(first.state.withdrawn for _, first in results)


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
        play_with_claims(seed, hosts=2)


def seeds(plant, count):
    """All of them, from near the first that shows a rare fault."""
    first = {explain_only_the_first_stall: 480, hold_no_report: 430}.get(plant, 0)
    return [*range(first, count), *range(first)]


def restart_without_the_leader(monkeypatch):
    may_restart = Leader._may_restart
    monkeypatch.setattr(Leader, "_may_restart", lambda it: may_restart(replace(it, setback=None)))


def blame_the_peer_after_a_freeze(monkeypatch):
    monkeypatch.setattr(faults, "_was_given_up", lambda *_: False)


def explain_only_the_first_stall(monkeypatch):
    hear = Stalls.hear

    def never_forget(stalls, *report):
        explained = stalls.explained
        yield from hear(stalls, *report)
        stalls.explained = max(explained, stalls.explained)

    monkeypatch.setattr(Stalls, "hear", never_forget)


def restart_after_a_stop(monkeypatch):
    may_restart = Leader._may_restart
    monkeypatch.setattr(Leader, "_may_restart", lambda it: may_restart(replace(it, stop="")))


def heed_late_messages(monkeypatch):
    report = machine._report
    monkeypatch.setattr(
        machine, "_report", lambda state, it: report(state, replace(it, step=state.step.number))
    )


def overlook_a_lost_host(monkeypatch):
    def lose(leader, host, _):
        leader.lost |= {host}
        return leader._conclude_if_all_done()

    monkeypatch.setattr(Leader, "lose", lose)


def wait_for_a_lost_host(monkeypatch):
    monkeypatch.setattr(Leader, "lose", lambda leader, _, cause: leader._note_trouble(cause))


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


def hold_no_report(monkeypatch):
    monkeypatch.setattr(uniting, "HOLD", 0.0)


def unite_any_hosts(monkeypatch):
    monkeypatch.setattr(roll, "is_one_world", lambda *_, **__: True)


def replay_nothing(monkeypatch):
    monkeypatch.setattr(uniting.Candidate, "replay", ())


def overlook_a_withdrawal(monkeypatch):
    monkeypatch.setattr(machine, "go_on_without", lambda *_: ())


@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (hold_no_report, "prompt_ranks_of_one_world_unite"),
        (unite_any_hosts, "hosts_that_are_apart_only_share_news"),
        (replay_nothing, "every_live_host_ends"),
        (overlook_a_withdrawal, "every_live_host_ends"),
    ],
)
def test_so_is_one_in_uniting(monkeypatch, plant, check):
    plant(monkeypatch)
    assert any(check in play_with_claims(seed, hosts=3) for seed in seeds(plant, 2000))
