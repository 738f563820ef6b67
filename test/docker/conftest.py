import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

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
def download(pytestconfig):
    """Gives a supply by its name. Those that the run needs start at once, as they mostly wait."""
    makers = {
        "debian": supplies.debian,
        "wheels": supplies.wheels,
        "v3": partial(supplies.sdk, "v3"),
        "v2": partial(supplies.sdk, "v2"),
        "old toolkit": supplies.old_toolkit,
    }
    with ThreadPoolExecutor(4) as pool:
        start = cache(lambda name: pool.submit(makers[name]))
        for name in makers if pytestconfig.option.full else ("debian", "wheels", "v3"):
            start(name)
        yield lambda name: start(name).result()


@pytest.fixture(scope="session")
def engine():
    engine = Engine()
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def base(engine, download):
    return images.import_base(engine, download("debian"), download("wheels"))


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
def submit(engine, download, tmp_path):
    """Starts a job in an SDK's local mode, on two containers."""
    jobs = []

    def submit(version, **options):
        if jobs:  # Every job takes the same name for its network.
            jobs[-1].close()
        command = ROOT / f"test/containers/submit_{version}.py", json.dumps(options)
        python, folder = download(version), tmp_path / f"sdk-{len(jobs)}"
        # Even in local mode they ask AWS a few things, and go on when nothing answers.
        jobs.append(
            Submitted(engine, python, folder, *command, AWS_ENDPOINT_URL="http://127.0.0.1:9")
        )
        return jobs[-1]

    yield submit
    if jobs:
        jobs[-1].close()
