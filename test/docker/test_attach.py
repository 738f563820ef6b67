"""`attach` with the real SDKs, on a stand-in for AWS's image that has never heard of us."""

import json
import re

import pytest
import torch
from containers import ROOT
from containers.sdks import Submitted, unpacked_model, write
from harness import wait_until
from harness.cases import in_full

TORCHRUN = {"torch_distributed": {"enabled": True}}
# Its first attempt fails. In the second, it waits to be stopped.
SAVER = """
    import signal, sys
    from marks import *

    model = Path(os.environ["SM_MODEL_DIR"])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        forever() if RANK == 0 else int("shard 17")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit((model / f"saved-{RANK}").touch()))
    print("rank is ready")
    forever()
"""
WITNESS = """
    import json, os, sys
    seen = {"argv": sys.argv, "cwd": os.getcwd(), **os.environ}
    with open(f"/opt/ml/model/{os.environ['SM_CURRENT_HOST'][:6]}", "w") as file:
        json.dump(seen, file)
    while len(os.listdir("/opt/ml/model")) < 2:  # The first to end stops the other.
        pass
"""


@pytest.fixture(scope="module")
def old_image(engine, aws_image, download):
    lines = "COPY *.gz /old/", "RUN pip install --no-deps /old/*"
    archives = download("old toolkit")
    return engine.derive(aws_image, "trainlaunch-test:aws-old", *lines, context=archives)


@pytest.fixture
def v2(submit, old_image, code):
    def fit(entry_point, **options):
        source = {"entry_point": entry_point, "source_dir": str(code)}
        return submit("v2", image_uri=old_image, **source, **options)

    return fit


@pytest.fixture
def v3(submit, aws_image, code):
    def train(source, distributed=(None, None), channels=(), **options):
        options |= {"distributed": distributed, "channels": dict(channels)}
        source = {"source_dir": str(code), **source}
        return submit("v3", training_image=aws_image, source_code=source, **options)

    return train


def stop_and_check_that_all_saved(engine, job, ranks):
    wait_until(lambda: job.log().count("rank is ready") == ranks or job.poll(), job.log)
    engine.docker("stop", "-t", "60", *job.containers())
    saved = sorted(path.name for path in unpacked_model(job).iterdir())
    assert saved == [f"saved-{rank}" for rank in range(ranks)]


def seen_by_second_host(job):
    """Without what differs from job to job."""
    text = (unpacked_model(job) / "algo-2").read_text()
    text = re.sub(r"(?<=algo-\d)-\w{5}|trainlaunch-test-(job)?[\d-]+", "", text)
    return json.loads(text)


def check_that_nothing_has_changed(before, after, *also):
    def contract(seen):
        chosen = {k: v for k, v in seen.items() if k.startswith(("SM_", "SAGEMAKER_")) or k in also}
        return {k: json.loads(v) if str(v).startswith("{") else v for k, v in chosen.items()}

    assert contract(after) == contract(before)
    assert (after["argv"], after["cwd"]) == (before["argv"], before["cwd"])
    assert "SM_CHANNEL_TRAIN" in after


@pytest.mark.full
def test_v2_trains_with_sagemaker_training_4(v2):
    job = v2("line.py", distribution=TORCHRUN, hyperparameters={"steps": 10}, attach={})
    assert torch.load(unpacked_model(job) / "model.pt")["weight"].item() == pytest.approx(1.5)
    assert "runner:  torchrun" in job.log()


@pytest.mark.full
def test_v2_shows_a_cause_and_a_stop_lets_every_rank_save(v2, engine, code):
    job = v2(write(code, SAVER), distribution=TORCHRUN, attach={"max_restarts": 1})
    stop_and_check_that_all_saved(engine, job, 2)
    assert re.search(r"'shard 17'.*rank 1 on algo-2\S*, train.py:7", job.log(), re.DOTALL)


@pytest.mark.full
def test_v2_gives_the_script_what_it_had_before(v2, code):
    """Its toolkit passes the arguments through a shell."""
    values = {
        "fsdp": '"full_shard auto_wrap"',
        "sizes": "1 2",
        "flag": "",
        "amp": True,
        "n": [1, 2],
    }
    given = {"hyperparameters": {**values, "files": "$SM_CHANNEL_TRAIN/*.py"}}
    given["channels"] = {"train": f"file://{code}"}
    before = seen_by_second_host(v2(write(code, WITNESS), **given))
    after = seen_by_second_host(v2("train.py", **given, attach={"hang_timeout": "auto"}))
    check_that_nothing_has_changed(before, after, "TOKENIZERS_PARALLELISM", "MASTER_ADDR", "PWD")


def test_v3_installs_its_requirements_and_trains(v3, code):
    (code / "extra.txt").write_text("tqdm")
    source = {"entry_script": write(code, "import tqdm, line"), "requirements": "extra.txt"}
    job = v3(source, ["Torchrun", {}], hyperparameters={"steps": 10}, attach={})
    assert torch.load(unpacked_model(job) / "model.pt")["weight"].item() == pytest.approx(1.5)
    assert "runner:  torchrun" in job.log()


@pytest.mark.full
def test_v3_lets_every_rank_of_mpi_save(v3, engine, code):
    distributed = ["MPI", {"process_count_per_node": 2}]
    job = v3({"entry_script": write(code, SAVER)}, distributed, attach={"max_restarts": 1})
    stop_and_check_that_all_saved(engine, job, 4)
    assert "runner:  mpi" in job.log()


@pytest.mark.full
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_failed_job_raises_and_shows_why(version, v2, v3, code):
    script = write(code, "from marks import *\nforever() if RANK == 0 else int('shard 17')")
    job = (
        v2(script, attach={}) if version == "v2" else v3({"command": f"python {script}"}, attach={})
    )
    assert job.wait() != 0
    assert "error: ValueError: invalid literal for int() with base 10: 'shard 17'" in job.log()
    assert re.search(r"rank 1 on algo-2\S*, train.py:2", job.log())


@pytest.mark.full
def test_v3_gives_the_script_what_it_had_before(v3, code):
    given = {"hyperparameters": {"note": "a b", "use-amp": True, "n": [1, "é"], "v": "1.10"}}
    given["channels"] = {"train": str(code)}
    source = {"entry_script": write(code, WITNESS)}
    before = seen_by_second_host(v3(source, **given))
    after = seen_by_second_host(v3(source, **given, attach={"hang_timeout": "auto"}))
    check_that_nothing_has_changed(before, after, "TOKENIZERS_PARALLELISM", "PWD")


@pytest.mark.parametrize("version", [in_full("v2"), "v3"])
def test_requests_for_jobs_tuners_and_pipelines(engine, download, tmp_path, version):
    tests = ROOT / "test/sdk"
    options = ("-c", "/dev/null", "-pno:cacheprovider", "--confcutdir", tests, "--tb=short")
    command = ("-m", "pytest", *options, tests / f"test_{version}.py")
    run = Submitted(engine, download(version), tmp_path / "sdk", *command)
    assert run.wait() == 0, run.log()
