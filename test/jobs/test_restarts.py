"""Restarts inside the running containers."""

import json

import pytest
from harness.cases import in_full

WAIT = "import marks\nmarks.mark('up')\nmarks.forever()"


@pytest.mark.parametrize("runner", [in_full("torchrun"), "mpi"])
@pytest.mark.any_backend
def test_a_crash_and_a_hang_restart_all_ranks(cluster, runner):
    script = """
        import backend, os, time, marks, psutil, torch.distributed as dist
        count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        old = marks.SHARED / f"pid.{marks.RANK}"
        assert not (old.exists() and psutil.pid_exists(int(old.read_text())))
        marks.mark("pid", os.getpid())
        marks.mark(f"attempt{count}", [marks.HOST, os.environ["TORCHELASTIC_MAX_RESTARTS"]])
        dist.init_process_group(backend.NAME)
        dist.barrier()
        if (count, marks.RANK) == (0, 1):
            (marks.BASE / "output/failure").write_text("of the first attempt")
            os.kill(os.getpid(), 9)
        if (count, marks.RANK) == (1, 0):
            time.sleep(999)
        dist.all_reduce(backend.ones(1)), backend.finish()
        dist.destroy_process_group()
    """
    settings = {"max_restarts": 2, "hang_timeout": 3}
    job = cluster.run(script, runner=runner, hosts=2, settings=settings).expect(0)
    for count in range(3):
        assert job.marks(f"attempt{count}") == {0: ["algo-1", "2"], 1: ["algo-2", "2"]}
    assert not (job[1].base / "output/failure").exists()
    assert job[1].log.count("Restarting all ranks") == 2


def test_the_last_reason_lists_every_attempt(cluster):
    script = "import os\nraise ValueError(f'try {os.environ[\"TORCHELASTIC_RESTART_COUNT\"]}')"
    host = cluster.run(script, settings={"max_restarts": 1}).expect(1)[0]
    record = json.loads((host.base / "output/data/trainlaunch/algo-1.json").read_text())
    assert [phase["name"] for phase in record["phases"]] == ["join", "prepare", "train", "train"]
    assert host.reason.startswith(
        "ValueError: try 1\n  rank 0 on algo-1, train.py:2 in <module> (attempt 2 of 2)\n\n"
        "Attempt 1: ValueError: try 0 (rank 0 on algo-1, train.py:2 in <module>)\n"
        "Attempt 2: ValueError: try 1"
    )


@pytest.mark.parametrize(
    "script",
    ["def broken(:", "import missing", "import argparse\nargparse.ArgumentParser().parse_args()"],
)
def test_what_would_only_repeat_is_not_restarted(cluster, script):
    host = cluster.run(script, hyperparameters={"typo": 1}, settings={"max_restarts": 3})[0]
    assert host.code != 0
    assert "(attempt 1 of 4)" in host.reason


def test_no_restart_after_a_stop(cluster):
    script = f"import signal\nsignal.signal(15, lambda *_: 1 / 0)\n{WAIT}"
    job = cluster.start(script, settings={"max_restarts": 3})
    job.wait_for_marks("up").signal()
    assert "(attempt 1 of 4)" in job.expect(1)[0].reason
