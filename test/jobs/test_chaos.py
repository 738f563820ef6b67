"""A few seeds of `scripts/chaos`."""

import pytest
from harness import chaos

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return chaos.undisturbed_weights(tmp_path_factory.mktemp("undisturbed"))


@pytest.mark.parametrize("seed", [0, 1, 2], ids=lambda seed: str(chaos.Trial.of(seed)))
def test_nothing_goes_wrong(cluster, weights, seed):
    found, _ = chaos.play(cluster, chaos.Trial.of(seed), weights)
    assert not found, cluster.jobs[0].logs()
