"""Registrations in a local run, where all hosts are on this machine."""

from types import SimpleNamespace

import pytest

from trainlaunch.coordinator.messages import Done, Registrations
from trainlaunch.diagnose.evidence import RankState, Registration
from trainlaunch.job.placement import Placement
from trainlaunch.supervisor.reporter import with_host_names


@pytest.mark.parametrize(
    ("local_run", "given", "named"),
    [
        ("run", "127.0.0.1:7777", "algo-1:7777"),
        ("run", "localhost:7777", "localhost:7777"),
        (None, "127.0.0.1:7777", "127.0.0.1:7777"),
    ],
)
def test_only_the_address_that_stands_for_the_first_host_gets_its_name(local_run, given, named):
    job = SimpleNamespace(master="algo-1", placement=Placement(local_run=local_run))
    place = Registration(0, 2, given)
    assert with_host_names(Registrations(3, (place,)), job).ranks[0].address == named
    done = Done(3, states=(RankState(0, "algo-1", registration=place), RankState(1, "algo-1")))
    assert [s.registration for s in with_host_names(done, job).states] == [
        Registration(0, 2, named),
        None,
    ]
