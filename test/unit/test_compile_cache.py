"""Where compile caches go, and how they are stored between jobs."""

import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from sources import write_files

from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.compile_cache import find_cache
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.paths import WARM_POOL, Paths
from trainlaunch.planning import make_plans
from trainlaunch.restart.compile_cache.files import list_files, remove_unfinished
from trainlaunch.restart.compile_cache.store import Store
from trainlaunch.runners.plan import Request
from trainlaunch.source.entry import Entry

LIBRARY = Path(sys.executable).read_bytes()


def job(env, instance="ml.c5.xlarge", host="algo-1"):
    hosts = ["algo-1", "algo-2"]
    resources = {"current_host": host, "hosts": hosts, "current_instance_type": instance}
    built = build_job(Config({}, resources, {}), Paths(), env, Machine())
    return replace(built, torch_version="2.0")


def places(instance="ml.c5.xlarge", setting="", **env):
    described = job({"TRAINLAUNCH_COMPILE_CACHE": setting, **env}, instance)
    entry = Entry(("python", "train.py"), ("train.py",))
    (plan,) = make_plans(Request(described, entry, Path("/code"), Path("/scratch")))
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NEURON_COMPILE_CACHE_URL")
    return [plan.environment(env).get(name) for name in names]


def test_nothing_moves_without_a_warm_pool_or_a_request():
    assert places("ml.trn1.2xlarge") == [None] * 3
    assert places("ml.trn1.2xlarge", "none", **{WARM_POOL: "/pool"}) == [None] * 3


def test_the_warm_pool_is_the_default():
    folder = "/pool/compile-cache/ml.trn1.2xlarge-torch-2.0"
    expected = [f"{folder}/{name}" for name in ("inductor", "triton", "neuron")]
    assert places("ml.trn1.2xlarge", **{WARM_POOL: "/pool"}) == expected


def test_compilers_never_work_in_the_checkpoint_folder():
    expected = [f"/opt/ml/compile-cache/{name}" for name in ("inductor", "triton", "neuron")]
    assert places("ml.trn1.2xlarge", "checkpoints", **{WARM_POOL: "/pool"}) == expected


def test_neuron_uses_s3_by_itself():
    assert places("ml.trn1.2xlarge", "s3://bucket/Cache/")[2] == "s3://bucket/Cache/neuron"
    assert places("ml.p5.48xlarge", "s3://bucket")[2] is None


def test_the_users_variables_win():
    mine = {"TRITON_CACHE_DIR": "/t", "NEURON_COMPILE_CACHE_URL": "/n"}
    assert places("ml.trn1.2xlarge", "checkpoints", **mine)[1:] == ["/t", "/n"]
    # Each of these places Triton's cache too.
    assert places(setting="checkpoints", TORCHINDUCTOR_CACHE_DIR="/i")[:2] == ["/i", None]
    assert places(setting="checkpoints", TRITON_HOME="/t")[1] is None


@pytest.mark.parametrize("setting", ["s3://", "s3:/bucket", "checkpoint", "/mnt/cache", "true"])
def test_a_bad_place_is_refused(setting):
    with pytest.raises(JobError, match="Set compile_cache to auto, checkpoints, none, or a prefix"):
        places(setting=setting)


def test_what_a_killed_compiler_left_is_removed(tmp_path):
    whole = {
        "inductor/ab/whole.so": LIBRARY,
        "headers/whole.h.gch": "gpch+014",
        "neuron/neuronxcc-2/MODULE_1/model.neff": "graph",
    }
    unfinished = {
        "inductor/ab/empty.so": "",
        "inductor/ab/cut.so": LIBRARY[:4096],
        "inductor/ab/headless.so": bytes(64) + LIBRARY[64:],
        "headers/cut.h.gch": "gpcWrite",
        "neuron/neuronxcc-2/MODULE_1/model.hlo.pb.lock": "",
        "neuron/neuronxcc-2/MODULE_2/model.log": "killed",
    }
    remove_unfinished(write_files(tmp_path, whole | unfinished))
    assert {name for name in whole | unfinished if (tmp_path / name).exists()} == set(whole)


@pytest.fixture
def start(tmp_path):
    """Start a job's host with `files` in its cache folder, and restore."""

    def start(name, host="algo-1", files=()):
        (folder := tmp_path / name).mkdir()
        write_files(folder, dict(files))
        store = Store(job({}, host=host), folder, str(tmp_path / "stored"), tmp_path)
        store.restore()
        return store, folder

    return start


def test_a_new_host_starts_from_the_first_hosts_cache(start):
    store, folder = start("first")
    write_files(folder, {"triton/a": "kernel", "inductor/locks/a.lock": ""})
    store.save()
    second = start("second", "algo-2")[1]
    assert not (second / "inductor").exists()
    assert (second / "triton/a").read_text() == "kernel"


@pytest.mark.parametrize("stack", ["xla", "native"])
def test_an_archive_of_the_first_release_is_restored_whole(tmp_path, stack):
    names = {"inductor/ab/a.py", "triton/K/a.json", "neuron/neuronxcc-2/MODULE_1/model.neff"}
    stored = tmp_path / "checkpoints/compile-cache/ml.trn2.48xlarge-torch-2.0/algo-1.zip"
    stored.parent.mkdir(parents=True)
    with zipfile.ZipFile(stored, "w") as archive:
        for name in names:
            archive.writestr(name, "built")
    described = job({"TRAINLAUNCH_COMPILE_CACHE": "checkpoints"}, "ml.trn2.48xlarge")
    described = replace(described, paths=Paths(tmp_path), neuron_stack=stack)
    cache = find_cache(described)
    cache.folder.mkdir()
    Store(described, cache.folder, cache.store, tmp_path).restore()
    assert set(list_files(tmp_path / "compile-cache")) == names


def test_restoring_replaces_only_the_files_that_were_stored(start):
    store, folder = start("first")
    write_files(folder, {"triton/a": "stored"})
    store.save()
    second = start("second", files={"triton/a": "old", "triton/b": "from the image"})[1]
    assert (second / "triton/a").read_text() == "stored"
    assert (second / "triton/b").read_text() == "from the image"


def test_a_running_job_stores_only_a_cache_that_has_settled(start, tmp_path):
    store, folder = start("first")
    for content in ("half", "half and half"):
        write_files(folder, {"triton/a": content})
        store.save_if_settled()
        assert not (tmp_path / "stored").exists()
    store.save_if_settled()
    assert (start("second")[1] / "triton/a").read_text() == "half and half"


def test_an_archive_that_was_removed_is_stored_again(start, tmp_path):
    store, folder = start("first")
    write_files(folder, {"triton/a": "kernel"})
    store.save()
    (tmp_path / "stored/algo-1.zip").unlink()
    store.save()
    assert list(list_files(start("second")[1])) == ["triton/a"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data.replace(b"second", b"sec0nd")]
)
def test_a_damaged_archive_is_left_out_whole_and_replaced(start, tmp_path, caplog, damage):
    (path := tmp_path / "stored/algo-1.zip").parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("triton/a", "first")
        archive.writestr("triton/b", "second")
    path.write_bytes(damage(path.read_bytes()))
    store, folder = start("first")
    assert list(folder.iterdir()) == []
    assert f"Cannot read the compile cache {path}" in caplog.text
    write_files(folder, {"triton/c": "third"})
    store.save()
    assert list(list_files(start("second")[1])) == ["triton/c"]
