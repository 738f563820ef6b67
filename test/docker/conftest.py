import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from containers import ROOT, images, supplies
from containers.engine import Engine
from containers.runs import Runs
from containers.sdks import Submitted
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
            "old toolkit": pool.submit(supplies.old_toolkit),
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


@pytest.fixture(scope="session")
def aws_image(engine, image, tmp_path_factory):
    return images.like_aws(engine, image, tmp_path_factory.mktemp("aws") / "context")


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


@pytest.fixture
def submit(engine, downloads, tmp_path):
    """Starts a job in an SDK's local mode, on two containers."""
    jobs = []

    def submit(version, **options):
        if jobs:  # Every job takes the same name for its network.
            jobs[-1].close()
        command = ROOT / f"test/containers/submit_{version}.py", json.dumps(options)
        python, folder = downloads[version].result(), tmp_path / f"sdk-{len(jobs)}"
        # Even in local mode they ask AWS a few things, and go on when nothing answers.
        jobs.append(
            Submitted(engine, python, folder, *command, AWS_ENDPOINT_URL="http://127.0.0.1:9")
        )
        return jobs[-1]

    yield submit
    if jobs:
        jobs[-1].close()
