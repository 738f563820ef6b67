import pytest

pytest.register_assert_rewrite("harness")

from harness import Cluster  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--warm", action="store_true", help="turn warm_start on in torchrun jobs")


@pytest.fixture
def cluster(tmp_path, request):
    cluster = Cluster(tmp_path, warm=request.config.getoption("--warm"))
    yield cluster
    cluster.close()
