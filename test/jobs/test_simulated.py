"""More of `scripts/simulate` than the quick tests have time for."""

import pytest
from simulation.invariants import breaches
from simulation.scenario import Scenario
from simulation.world import World

pytestmark = pytest.mark.full


def play(seed, hosts=None):
    return breaches(World(Scenario.of(seed, hosts)).run())


@pytest.mark.parametrize("first", range(300, 3000, 900))
def test_no_invariant_breaks(first):
    assert {seed: found for seed in range(first, first + 900) if (found := play(seed))} == {}


@pytest.mark.parametrize("seed", range(3))
def test_nor_among_a_thousand_hosts(seed):
    assert play(seed, hosts=1000) == {}
