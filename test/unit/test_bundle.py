"""The bundle as a file. `test/jobs/test_bundle.py` runs jobs from it."""

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import trainlaunch
from trainlaunch.bundle.build import build_bundle
from trainlaunch.errors import JobError

PACKAGE = Path(trainlaunch.__file__).parent


def run(*argv, **options):
    return subprocess.run([sys.executable, *argv], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    file = tmp_path_factory.mktemp("bundle") / "trainlaunch.pyz"
    file.write_bytes(build_bundle())
    return file


def test_it_is_the_whole_package_in_pure_python_with_the_licences_of_the_rest(bundle):
    with zipfile.ZipFile(bundle) as archive:
        names = set(archive.namelist())
        assert b"Redistribution and use" in archive.read("trainlaunch/_carried/pynvml.py")
    ours = {
        f"trainlaunch/{path.relative_to(PACKAGE)}"
        for path in PACKAGE.rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".typed")
    }
    assert ours <= names
    others = {name.removeprefix("trainlaunch/_carried/") for name in names - ours}
    assert {name for name in others if not name.endswith(".py")} == {
        "licences/backports.tarfile/LICENSE",
        "licences/tomli/LICENSE",
    }
    assert {"tomli/_parser.py", "backports/tarfile/__init__.py"} <= others
    assert {name for name in others if "/" not in name} == {"__main__.py", "pynvml.py"}


def test_the_bytes_depend_on_nothing_but_the_files(bundle, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "trainlaunch", copy_function=shutil.copyfile)
    (tmp_path / "trainlaunch/errors.py").chmod(0o700)
    (tmp_path / "trainlaunch/._errors.py").write_text("of macOS")
    env = {**os.environ, "TZ": "Pacific/Auckland"}
    done = run("-m", "trainlaunch", "bundle", "new folder/a.pyz", cwd=tmp_path, env=env, umask=0o77)
    digest = hashlib.sha256(bundle.read_bytes()).hexdigest()
    assert done.stdout == f"{digest}  new folder/a.pyz\n", done.stderr
    assert run(bundle, "bundle", "b.pyz", cwd=tmp_path).returncode == 0
    for made in ("new folder/a.pyz", "b.pyz"):
        assert (tmp_path / made).read_bytes() == bundle.read_bytes()


@pytest.mark.parametrize(
    ("name", "said"),
    [("train.py", "is not a bundle"), (".", "is not a bundle"), ("train.py/a.pyz", "Cannot write")],
)
def test_it_overwrites_nothing_else(tmp_path, name, said):
    (tmp_path / "train.py").write_text("work")
    done = run("-m", "trainlaunch", "bundle", name, cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["work"]


def test_a_package_that_cannot_be_carried_is_named(monkeypatch):
    monkeypatch.setattr(metadata, "files", lambda _: None)
    with pytest.raises(JobError, match=r"pip install --ignore-installed backports\.tarfile"):
        build_bundle()


def test_what_the_image_lacks_is_the_jobs_reason(bundle, tmp_path):
    (tmp_path / "output").mkdir()
    done = run("-S", bundle, "train", env={"SAGEMAKER_BASE_DIR": str(tmp_path)})
    assert done.returncode == 1
    assert done.stderr == f"trainlaunch: error: {(tmp_path / 'output/failure').read_text()}"
    assert done.stderr.endswith("pip install sagemaker-training psutil\n")
    assert "needs the package psutil" in run("-S", bundle, "doctor").stderr


def test_a_damaged_bundle_says_so(bundle, tmp_path):
    (tmp_path / "a.pyz").write_bytes(
        bundle.read_bytes().replace(b"class JobError", b"class JobErr0r")
    )
    assert "a.pyz is damaged" in run(tmp_path / "a.pyz", "--version").stderr
