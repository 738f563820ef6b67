"""The XLA runner's plans, and its adapter on a stand-in torch_xla. test/xla has the real one."""

import os
import subprocess
from pathlib import Path

import pytest
from harness.cluster import write_files

import trainlaunch
from trainlaunch import start
from trainlaunch.diagnose.native import complaint_in
from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.paths import Paths
from trainlaunch.planning import make_plans, unmet_prerequisites
from trainlaunch.runners.plan import Request
from trainlaunch.runners.xla import adapters
from trainlaunch.source.entry import find_entry

CPU, GPU, TRAINIUM = "ml.c5.xlarge", "ml.g5.12xlarge", "ml.trn1.2xlarge"
RANKS = "TRAINLAUNCH_PROCESSES_PER_HOST"
CALLER = start.command("trainlaunch.runners.xla.mp_fn")
MP_FN = "def _mp_fn(index): pass\n"


@pytest.fixture
def plan(tmp_path):
    def plan(instance_type, env=None, script="", module=None):
        (tmp_path / "train.py").write_text(script)
        config = Config(
            hyperparameters={"sagemaker_pytorch_xla_multi_worker_enabled": "true"},
            resources={
                "current_host": "algo-1",
                "hosts": ["algo-1"],
                "current_instance_type": instance_type,
            },
            channels={},
        )
        job = build_job(config, Paths(), env or {}, Machine())
        entry = find_entry(tmp_path, "train.py", module)
        return make_plans(Request(job, entry, tmp_path, tmp_path))[-1]

    return plan


@pytest.mark.parametrize(
    ("instance_type", "env", "device", "ranks"),
    [
        (CPU, {}, "CPU", 1),
        (GPU, {}, "CUDA", 4),
        (TRAINIUM, {}, "NEURON", 2),
        (GPU, {"PJRT_DEVICE": "CPU"}, "CPU", 1),
        (GPU, {"PJRT_DEVICE": "GPU"}, "CUDA", 4),
        (GPU, {"PJRT_DEVICE": ""}, "CUDA", 4),
        (GPU, {"CUDA_VISIBLE_DEVICES": "2,3"}, "CUDA", 2),
        (GPU, {"XLA_USE_SPMD": "1"}, "CUDA", 1),
        (GPU, {RANKS: "3"}, "CUDA", 3),
        (CPU, {"PJRT_DEVICE": "XPU", RANKS: "2"}, "XPU", 2),
    ],
)
def test_device_and_ranks(plan, instance_type, env, device, ranks):
    made = plan(instance_type, env)
    assert (made.runner, made.env["PJRT_DEVICE"].value, made.local_ranks) == ("xla", device, ranks)
    assert f"--nproc-per-node={ranks}" in made.launcher


@pytest.mark.parametrize(
    ("instance_type", "env", "words"),
    [
        (GPU, {RANKS: "5"}, "Set processes_per_host to 4 or less"),
        (TRAINIUM, {RANKS: "3"}, "a count that fits: 1, 2"),
        (CPU, {"PJRT_DEVICE": "CUDA"}, "set PJRT_DEVICE=CPU"),
        (GPU, {"PJRT_DEVICE": "NEURON"}, "set PJRT_DEVICE=CUDA"),
        (GPU, {"XLA_COORDINATOR_PORT": "http"}, "Bad value 'http' in the variable XLA_COORD"),
        (GPU, {"XLA_COORDINATOR_PORT": "7777"}, "Set it to another port"),
    ],
)
def test_refusals(plan, instance_type, env, words):
    with pytest.raises(JobError, match=words):
        plan(instance_type, env)


def test_the_jobs_port_stays_and_counts_left_in_the_image_go(plan):
    stale = {"GPU_NUM_DEVICES": "4", "NEURONCORE_NUM_DEVICES": "2", "PJRT_LOCAL_PROCESS_RANK": "0"}
    given = {**stale, "XLA_COORDINATOR_PORT": "9000"}
    env = plan(GPU, given).environment(given)
    assert env["XLA_COORDINATOR_PORT"] == "9000"
    assert not stale.keys() & env.keys()


@pytest.mark.parametrize(
    ("instance_type", "version", "versions_that_can"),
    [
        (GPU, "2.2.0", None),
        (GPU, "2.8.1+cuda12.6", None),
        (GPU, "2.1.0", "2.2 to 2.8"),
        (GPU, "2.9.0", "2.2 to 2.8"),
        (GPU, "2.10.0.dev1", "2.2 to 2.8"),
        (TRAINIUM, "2.9.0", None),
        (TRAINIUM, "1.13.1+torchneurong", "2.1 and later"),
        (CPU, "2.10.0", None),
    ],
)
def test_a_torch_xla_that_cannot_serve_the_device(
    plan, tmp_path, monkeypatch, instance_type, version, versions_that_can
):
    # Planning succeeds whatever is installed, as requirements.txt may yet replace it.
    made = plan(instance_type)
    write_files(tmp_path, {"site/torch_xla-0.dist-info/METADATA": f"Version: {version}\n"})
    monkeypatch.syspath_prepend(tmp_path / "site")
    if versions_that_can:
        (need,) = unmet_prerequisites(made, {})
        assert need.startswith(f"torch-xla {version} cannot serve PJRT_DEVICE=")
        assert f"Versions {versions_that_can} can" in need
    else:
        assert unmet_prerequisites(made, {}) == []


@pytest.mark.parametrize(
    ("script", "called_for_it"),
    [
        (MP_FN, True),
        (MP_FN + "if __name__ == '__main__': main()", True),
        ("from worker import _mp_fn", True),
        (MP_FN + "xmp.spawn(_mp_fn)", False),
        (MP_FN + "if __name__ == '__main__': _mp_fn(0)", False),
        ("# _mp_fn\nmain()", False),
        ("def _mp_fn(:", False),
    ],
)
def test_mp_fn_is_called_only_for_a_script_that_does_not(plan, script, called_for_it):
    launcher = CALLER[1:] if called_for_it else ()
    assert plan(GPU, script=script).script[1:] == (*launcher, "train.py")
    assert plan(GPU, script=script, module="train").script[1:] == (*launcher, "-m", "train")


def test_a_rank_that_lost_the_coordinator_is_not_the_cause():
    assert complaint_in(
        "while calling /tensorflow.CoordinationService/PollForError:\n"
        ':UNKNOWN:Error received from peer  {grpc_status:14, grpc_message:"Socket closed"}'
    )


STAND_IN = {
    "torch_xla/__init__.py": "",
    "torch_xla/core/xla_model.py": "",
    "torch_xla/runtime.py": "global_ordinal, addressable_device_count = lambda: 7, lambda: 1",
    "torch_xla/_internal/pjrt.py": "def initialize_multiprocess(*place): print('joined', place)",
    "torch_xla/distributed/xla_multiprocessing.py": "def spawn(fn): print('multiplied')",
    "bin/train.py": """
        import os, sys
        def _mp_fn(index):
            print(index, os.environ["PJRT_LOCAL_PROCESS_RANK"], __name__, sys.argv[1:])
    """,
}


@pytest.mark.parametrize(
    ("entry", "name"), [(["bin/train.py"], "train"), (["-m", "bin.train"], "bin.train")]
)
def test_a_rank_joins_and_spawns_nothing(tmp_path, entry, name):
    write_files(tmp_path, STAND_IN)
    site = Path(trainlaunch.__file__).parent / "probe/site"
    env = {"_TRAINLAUNCH_ADAPTER": adapters.__file__, "_TRAINLAUNCH_XLA": "1"}
    env |= {"RANK": "7", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}
    output = subprocess.check_output(
        [*CALLER, *entry, "--lr", "1"],
        env={**env, "PYTHONPATH": f"{tmp_path}{os.pathsep}{site}"},
        cwd=tmp_path,
        text=True,
    )
    assert output.splitlines() == ["joined (3, 4)", f"7 3 {name} ['--lr', '1']"]
