"""The real SageMaker SDKs as clients, in local mode on two containers."""

import json
import os

import pytest
import torch
from containers.sdks import unpacked_model, write
from harness import wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def v2(submit, image, code):
    def fit(entry_point, **options):
        return submit(
            "v2", image_uri=image, entry_point=entry_point, source_dir=str(code), **options
        )

    return fit


@pytest.fixture
def v3(submit, image, code):
    def train(entry_script, distributed, channels=(), **options):
        source = {"source_dir": str(code), "entry_script": entry_script}
        return submit(
            "v3",
            training_image=image,
            source_code={**source, "command": "exec trainlaunch train"},
            distributed=distributed,
            channels=dict(channels),
            **options,
        )

    return train


@pytest.mark.parametrize(("switch", "runner"), [("torch_distributed", "torchrun"), ("mpi", "mpi")])
def test_v2_trains_a_model_that_loads(v2, switch, runner):
    job = v2("line.py", distribution={switch: {"enabled": True}}, hyperparameters={"steps": 10})
    assert torch.load(unpacked_model(job) / "model.pt")["weight"].item() == pytest.approx(1.5)
    assert f"runner:  {runner}" in job.log()


def test_v2_lets_the_slower_independent_host_finish(v2, code):
    script = """
        import os, pathlib, time
        host = os.environ["SM_CURRENT_HOST"][:6]
        while host == "algo-2" and not os.path.exists("go"):
            time.sleep(0.01)
        pathlib.Path(os.environ["SM_MODEL_DIR"], host).touch()
    """
    job = v2(write(code, script))
    wait_until(lambda: "Waiting for the other hosts" in job.log() or job.poll(), job.log)
    (code / "go").touch()
    assert sorted(os.listdir(unpacked_model(job))) == ["algo-1", "algo-2"]


def test_v2_shows_why_a_script_failed(v2, code):
    script = """
        from marks import *
        forever() if RANK == 0 else int("shard 17")
    """
    job = v2(write(code, script), distribution={"torch_distributed": {"enabled": True}})
    assert job.wait() != 0
    assert "error: ValueError: invalid literal for int() with base 10: 'shard 17'" in job.log()
    assert "rank 1 on algo-2" in job.log()


def test_v3_trains_a_model_that_loads(v3):
    job = v3("line.py", ["MPI", {}], hyperparameters={"steps": 10})
    assert torch.load(unpacked_model(job) / "model.pt")["weight"].item() == pytest.approx(1.5)
    assert "runner:  mpi" in job.log()


def test_v3_keeps_its_arguments_and_variables_and_gains_the_stop(v3, engine, code, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/sample").write_text("seven")
    script = """
        import signal, sys
        from marks import *

        def save(*_):
            names = "WORLD_SIZE SM_CURRENT_HOST_RANK SM_HOST_COUNT SM_ENTRY_SCRIPT SM_HP_USE_AMP"
            sample = Path(os.environ["SM_CHANNEL_TRAIN"], "sample").read_text()
            seen = [sys.argv[1:], sample, *map(os.getenv, names.split())]
            Path(os.environ["SM_MODEL_DIR"], str(RANK)).write_text(json.dumps(seen))
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        Path(os.environ["SM_MODEL_DIR"], f"ready-{RANK}").touch()
        forever()
    """
    job = v3(
        write(code, script),
        ["Torchrun", {"process_count_per_node": 2}],
        channels={"train": str(tmp_path / "data")},
        hyperparameters={"note": "a b", "use-amp": True},
    )
    wait_until(lambda: len(list(job.folder.glob("model/ready-*"))) == 4 or job.poll(), job.log)
    engine.docker("stop", "-t", "60", *job.containers())
    model = unpacked_model(job)
    arguments = ["--note", "a b", "--use-amp", "true"]
    assert [json.loads((model / str(rank)).read_text()) for rank in range(4)] == [
        [arguments, "seven", "4", host_rank, "2", "train.py", "true"] for host_rank in "0011"
    ]
