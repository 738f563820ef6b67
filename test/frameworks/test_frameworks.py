"""Each framework's script through each fault, on two hosts with separate disks.

The default run takes each framework through one fault.
"""

import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from harness.cases import in_full
from harness.examples import FEWER_COLLECTIONS, sync_checkpoints
from harness.waiting import PATIENCE, wait_until
from safetensors.torch import load_file

pytestmark = pytest.mark.timeout(1200)

SCRIPTS = {path.name: path.read_bytes() for path in Path(__file__).parent.glob("scripts/*.*")}
STEPS = 16
# The timeout is above the pauses between a rank's tries to reach the store, which grow on a slow
# machine. A hung rank whose handler only sets a flag takes the whole grace.
END_HANGS = {"hang_timeout": 10, "stop_grace": 3}


def lightning_checkpoint(folder):
    saved = torch.load(folder / "last.ckpt")
    return saved["global_step"], saved["state_dict"]["net.weight"]


def accelerate_checkpoint(folder):
    last = max(folder.glob("step-*"))
    step = torch.load(last / "custom_checkpoint_0.pkl")["step"]
    return step, load_file(last / "model.safetensors")["weight"]


def trainer_checkpoint(folder):
    last = max(folder.glob("checkpoint-*"))
    step = json.loads((last / "trainer_state.json").read_text())["global_step"]
    return step, load_file(last / "model.safetensors")["weight"]


def deepspeed_checkpoint(folder):
    last = folder / (folder / "latest").read_text()
    saved = torch.load(last / "mp_rank_00_model_states.pt", weights_only=False)
    return saved["global_steps"], saved["module"]["weight"]


def snapshot(folder):
    saved = torch.load(folder / "snapshot.pt")
    return saved["step"], saved["model"]["weight"]


@dataclass(frozen=True)
class Script:
    program: str
    runner: str
    read_checkpoint: object
    # The framework's function in which the other ranks wait for one that hangs.
    waits_in: str = ""
    saves_step: int = 6

    @property
    def ranks(self):
        return 2 if self.runner == "torchrun" else 4


ROWS = {
    "lightning": Script("lit.py", "torchrun", lightning_checkpoint, "optimizer_step"),
    "lightning_itself": Script("lit.py", "process", lightning_checkpoint, "optimizer_step"),
    "accelerate": Script("accel.py", "torchrun", accelerate_checkpoint),
    "accelerate_launch": Script("accel.sh", "process", accelerate_checkpoint),
    # enable_jit_checkpoint saves before the optimizer's step.
    "trainer": Script("hf_trainer.py", "torchrun", trainer_checkpoint, "training_step", 5),
    "deepspeed": Script("zero.py", "torchrun", deepspeed_checkpoint),
    "shell_torchrun": Script("ddp.sh", "process", snapshot),
    "spawn": Script("spawn.py", "process", snapshot),
}


def rows(*always):
    """Those named run by default, and the others with --full."""
    assert set(always) <= ROWS.keys()
    cases = [
        pytest.param(script, id=name, marks=() if name in always else pytest.mark.full)
        for name, script in ROWS.items()
    ]
    return pytest.mark.parametrize("script", cases)


def prepare(cluster, script, faults="", files=SCRIPTS, **settings):
    return cluster.prepare(
        program=script.program,
        files=files,
        runner=script.runner,
        hosts=2,
        separate_disks=True,
        settings=settings,
        env={
            "TEST_RANKS": str(script.ranks),
            "TEST_FAULTS": faults,
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            **FEWER_COLLECTIONS,
        },
    )


def line_of(text, file="faults.py"):
    lines = SCRIPTS[file].decode().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    return f"{file}:{number}"


CRASH = "ValueError: shard 17 is corrupt"
CRASH_PLACE = f"{line_of('raise ValueError')} in strike"
HANG_PLACE = f"{line_of('sleep(3600)')} in strike"


def steps_of_last_attempt(job, script):
    tallies = [(job.shared / f"steps.{rank}").read_text() for rank in range(script.ranks)]
    return {len(tally.split()[-1]) for tally in tallies}


def record_of(job):
    return json.loads((job[0].base / "output/data/trainlaunch/algo-1.json").read_text())


def final_weights(job, script):
    first, *others = (torch.load(job.shared / f"weights.{rank}") for rank in range(script.ranks))
    assert all(torch.equal(first, other) for other in others)
    return first


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def undisturbed(cluster, script, references):
    """The weights that the script ends with when nothing happens to it."""
    if script not in references:
        job = prepare(cluster, script).start().expect(0)
        assert steps_of_last_attempt(job, script) == {STEPS}
        assert record_of(job)["training"]["steps"] == STEPS
        references[script] = final_weights(job, script)
        assert (references[script].flatten() - torch.linspace(-1, 1, 32)).abs().max() > 0.01
    return references[script]


@pytest.mark.parametrize("ranks", [1, in_full(2)])
def test_accumulated_batches_and_groups_of_parameters_are_one_step(cluster, ranks):
    env = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **FEWER_COLLECTIONS}
    job = cluster.run(
        program="accumulate.py", files=SCRIPTS, runner="torchrun", ranks=ranks, env=env
    )
    assert "Made 39 updates." in job.expect(0)[0].log
    assert "Trained 39 steps in all" in job[0].log


@rows("shell_torchrun", "spawn")
def test_a_crash_is_named_with_its_rank_and_line(cluster, script):
    job = prepare(cluster, script, "crash").start().wait()
    expected = f"{CRASH}\n  rank {script.ranks - 1} on algo-2, {CRASH_PLACE}"
    for host in job.hosts:
        assert host.code != 0, job.logs()
        assert host.reason.startswith(expected), job.logs()
        assert "out of memory" not in host.failure.lower()


@rows("lightning")
def test_a_hang_is_named_with_its_rank_and_line(cluster, script):
    job = prepare(cluster, script, "hang", **END_HANGS).start().wait()
    for host in job.hosts:
        assert host.code != 0, job.logs()
        headline, culprit, *_ = host.reason.splitlines()
        assert headline.startswith("No progress for"), job.logs()
        assert f"rank {script.ranks - 1} did not arrive" in headline
        assert script.waits_in in headline
        assert culprit == f"  rank {script.ranks - 1} on algo-2, {HANG_PLACE}, at step 5"


@rows()
def test_a_failed_allocation_names_what_holds_the_memory(cluster, script):
    reason = prepare(cluster, script, "leak").start().wait()[0].reason
    assert reason.startswith(f"Rank {script.ranks - 1} ran out of memory at step "), reason
    assert "320 MiB in `_kept` (faults.py; 20 tensors)" in reason


@rows()
def test_nan_is_noticed(cluster, script):
    job = prepare(cluster, script, "nan").start().expect(0)
    if script.program == "zero.py":
        # DeepSpeed skips each update whose gradients are not finite, as a GradScaler does.
        assert final_weights(job, script).isfinite().all()
        assert not record_of(job)["findings"]
        return
    (found,) = record_of(job)["findings"]
    finite, broken = map(int, re.findall(r"\d+", found["message"]))
    assert found["kind"] == "nan"
    assert finite < 6 <= broken


def stopped(cluster, script, fault="stop"):
    job = prepare(cluster, script, fault).start().wait_for_marks("stoppable", script.ranks)
    job.signal()
    return job.expect(0)


@rows("accelerate", "deepspeed")
def test_a_stop_reaches_each_rank_once_and_saves(cluster, script):
    job = stopped(cluster, script)
    for rank in range(script.ranks):
        assert (job.shared / f"signals.{rank}").read_bytes().count(signal.SIGTERM) == 1, rank
    assert steps_of_last_attempt(job, script) == {6}
    assert record_of(job)["training"]["steps"] == 6
    step, weight = script.read_checkpoint(job[0].base / "checkpoints")
    assert (step, weight.shape) == (script.saves_step, (8, 4))
    assert not any("Killed" in host.log for host in job.hosts), job.logs()


@rows()
def test_restarts_end_with_the_weights_of_an_undisturbed_run(cluster, script, undisturbed):
    job = prepare(cluster, script, "crash,hang", max_restarts=2, **END_HANGS).start()
    wait_until(lambda: job[0].code is not None, job.logs, 3 * PATIENCE)
    job.expect(0)

    record = record_of(job)
    crash, hang, end = (p["verdict"]["cause"] for p in record["phases"] if p["name"] == "train")
    last = (script.ranks - 1, "algo-2")
    assert (crash["rank"], crash["host"], crash["place"]) == (*last, CRASH_PLACE)
    assert (hang["rank"], hang["host"], hang["place"]) == (*last, HANG_PLACE)
    assert (crash["headline"], hang["hung"], end) == (CRASH, True, None)
    # Starting afresh would give the same weights.
    assert steps_of_last_attempt(job, script) == {STEPS - 8}
    assert [attempt["first_step"] for attempt in record["training"]["attempts"]] == [0, 4, 8]
    assert torch.equal(final_weights(job, script), undisturbed)


@rows("trainer")
def test_ready_ranks_end_with_the_weights_of_an_undisturbed_run(cluster, script, undisturbed):
    job = prepare(cluster, script, "awaited_crash", max_restarts=1, warm_start=True).start()
    if script.program.endswith(".py"):
        for host in job.hosts:
            host.wait_for_log("ranks are ready, with")
    job.mark("crash")
    for host in job.expect(0).hosts:
        assert "with nothing imported" not in host.log
        assert "Ready ranks stop before" not in host.log
    assert steps_of_last_attempt(job, script) == {STEPS - 4}
    assert torch.equal(final_weights(job, script), undisturbed)


STARTING_OVER = {
    "resume_from_checkpoint": """
        from transformers import Trainer, TrainingArguments
        class Net(torch.nn.Linear):
            def forward(self, x):
                return {"loss": loss(super().forward(x))}
        arguments = TrainingArguments("/tmp/out", max_steps=6, use_cpu=True)
        Trainer(Net(2, 2), arguments, train_dataset=[{"x": torch.ones(2)}]).train()
    """,
    "ckpt_path": """
        import lightning
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)
            def training_step(self, x):
                return loss(self.layer(x))
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        loader = torch.utils.data.DataLoader(torch.ones(8, 2))
        lightning.Trainer(max_steps=6, logger=False).fit(Net(), loader)
    """,
}


@pytest.mark.full
@pytest.mark.parametrize("option", STARTING_OVER)
def test_a_trainer_that_starts_over_is_told_its_own_option(cluster, option):
    script = """
        import os, torch
        calls = []
        def loss(output):
            calls.append(None)
            assert len(calls) < 5 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
            return output.sum()
    """
    log = cluster.run(script + STARTING_OVER[option], settings={"max_restarts": 1}).expect(0)[0].log
    (warning,) = re.findall(r"warning: Attempt 2 started over\. 4 steps.*", log)
    assert [name for name in STARTING_OVER if name in warning] == [option]


def test_a_stop_goes_past_accelerate_launch_with_one_process(cluster):
    script = """
        import marks, signal, sys, time
        def save(*_):
            time.sleep(6)  # Its launcher would kill it after 5 s.
            marks.mark("saved"), sys.exit()
        signal.signal(signal.SIGTERM, save)
        marks.mark("up"), marks.forever()
    """
    shell = "#!/bin/sh\naccelerate launch --cpu --num_processes 1 fit.py"
    job = cluster.start(shell, program="go.sh", files={"fit.py": script})
    job.wait_for_marks("up").signal()
    assert job.expect(0).marks("saved")


@rows()
def test_the_next_job_goes_on_from_an_uneven_stop(cluster, script, undisturbed):
    first, second = stopped(cluster, script, "uneven_stop"), prepare(cluster, script)
    sync_checkpoints(first, second)
    second.start().expect(0)
    assert steps_of_last_attempt(second, script) == {STEPS - 6}
    # In the middle of an epoch, Lightning resumes with the epoch's first batches.
    assert torch.equal(final_weights(second, script), undisturbed) == (script.program != "lit.py")


@pytest.mark.full
def test_a_save_that_blocks_after_a_crash_is_named_by_its_callback(cluster):
    saving = SCRIPTS["lit.py"].replace(b"save_last=True", b"save_last=True, save_on_exception=True")
    files = {**SCRIPTS, "lit.py": saving}
    job = prepare(cluster, ROWS["lightning"], "crash", files, **END_HANGS)
    for host in job.start().wait().hosts:
        assert host.reason.startswith(f"{CRASH}\n  rank 1 on algo-2, {CRASH_PLACE}"), job.logs()
        assert f"{line_of('trainer.fit', 'lit.py')}, in ModelCheckpoint.on_exception" in host.reason
