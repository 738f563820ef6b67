import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from containers import ROOT, images, supplies
from containers.engine import Engine
from containers.runs import Runs
from harness import needs


@pytest.fixture(scope="session", autouse=True)
def _machine():
    needs.root()
    needs.programs("apt-ftparchive", "debootstrap", "docker", "dockerd", "iptables")
    if not needs.works("docker", "compose", "version"):
        needs.programs("docker-compose")


@pytest.fixture(scope="session")
def downloads():
    """All at once, and beside the image's build, as they mostly wait."""
    with ThreadPoolExecutor(4) as pool:
        yield {
            "debian": pool.submit(supplies.debian),
            "wheels": pool.submit(supplies.wheels),
            **{version: pool.submit(supplies.sdk, version) for version in ("v2", "v3")},
        }


@pytest.fixture(scope="session")
def engine():
    engine = Engine()
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def base(engine, downloads):
    return images.import_base(engine, downloads["debian"].result(), downloads["wheels"].result())


@pytest.fixture(scope="session")
def image(engine, base):
    return images.build(engine, "cpu", BASE_IMAGE=base, PACKAGES="scikit-learn")


@pytest.fixture
def code(tmp_path):
    folder = tmp_path / "code"
    folder.mkdir()
    shutil.copy(ROOT / "test/containers/line.py", folder)
    shutil.copy(ROOT / "test/harness/marks.py", folder)
    return folder


@pytest.fixture
def runs(engine, image, code):
    runs = Runs(engine, image, code)
    yield runs
    runs.close()
