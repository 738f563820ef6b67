"""Restarts inside the running containers."""

import json
import re

import pytest
from harness import dropin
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


# It saves every tenth step. `faults` has what happens at which step of which attempt.
TRAIN = """
    import marks, os, sys, torch
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
    path = marks.SHARED / f"last-{marks.RANK}.pt"
    torch.manual_seed(0)
    net = torch.nn.Linear(2, 2)
    optimizer, start = torch.optim.$optimizer(net.parameters()), 0
    if "--resume" in sys.argv:
        start, weights, state = torch.load(path)
        net.load_state_dict(weights)
        "--weights-only" in sys.argv or optimizer.load_state_dict(state)
    for step in range(start + 1, 61):
        net(torch.ones(2)).sum().backward()
        optimizer.step()
        if step % 10 == 0:
            torch.save((step, net.state_dict(), optimizer.state_dict()), path)
        $fault
"""
RESUME = {"restart_args": "--resume"}


def training(fault, optimizer="AdamW"):
    return TRAIN.replace("$optimizer", optimizer).replace("$fault", fault)


def record_of(host):
    return json.loads((host.base / "output/data/trainlaunch/algo-1.json").read_text())


def test_the_log_and_the_record_say_what_was_lost(cluster):
    script = training("(attempt, step) == (1, 47) and os.kill(os.getpid(), 9)")
    host = cluster.run(script, settings={"max_restarts": 1, **RESUME}).expect(0)[0]
    assert re.search(r"Attempt 2 resumed at step 40\. 7 steps \(.* s\) were lost\.", host.log)
    assert "the job should save every 2 steps" in host.log
    record = record_of(host)
    assert record["training"]["attempts"] == [
        {"first_step": 0, "lost_steps": 7},
        {"first_step": 40, "lost_steps": 0},
    ]
    assert (record["training"]["seconds"]["lost"] > 0, record["findings"]) == (True, [])


def test_a_script_that_does_not_resume_is_warned_of_at_once(cluster):
    script = training(
        "assert (attempt, step) != (1, 41); step == 3 < attempt + 2 and marks.forever()"
    )
    job = cluster.start(script, settings={"max_restarts": 1})
    job[0].wait_for_log("warning: Attempt 2 started over. 41 steps")
    job.signal()
    (finding,) = record_of(job.expect(143)[0])["findings"]
    assert (finding["kind"], "restart_args" in finding["message"]) == ("started_over", True)


@pytest.mark.parametrize(
    ("optimizer", "resumes"), [("AdamW", True), in_full("AdamW", False), in_full("SGD", True)]
)
def test_the_same_exception_at_the_same_step_gets_three_attempts(cluster, optimizer, resumes):
    script = training("assert step != 13, 'bad batch'", optimizer)
    job = dropin.prepare(cluster, script, "--max-restarts=7")
    job[0].env |= {"TRAINLAUNCH_RESTART_ARGS": "--resume" * resumes}
    reason = dropin.last_words(job.start().expect(1)[0])
    assert "(attempt 3 of 8)" in reason
    assert "not restarted again, as 3 attempts in a row failed alike and got no further" in reason


@pytest.mark.full
@pytest.mark.parametrize(
    ("optimizer", "more"), [("AdamW", ""), ("SGD", ""), ("AdamW", "--weights-only")]
)
def test_a_job_that_gains_between_crashes_goes_on(cluster, optimizer, more):
    script = training("assert step != start + 13, 'out of memory'", optimizer)
    settings = {"max_restarts": 7, "restart_args": f"--resume {more}"}
    host = cluster.run(script, settings=settings).expect(0)[0]
    assert host.log.count("Restarting all ranks") == 5
    assert host.log.count("It is not known whether attempt") == 5 * (optimizer == "SGD")


def test_the_first_cause_leads_when_restarts_fail_before_a_step(cluster):
    script = training("step == 20 and (path.unlink(), os.kill(os.getpid(), 9))")
    script = f"    import sys\n    '--resume' in sys.argv and open('step-20/model.pt'){script}"
    host = cluster.run(script, settings={"max_restarts": 7, **RESUME}).expect(137)[0]
    lead = host.reason.partition("\n\n")[0]
    assert lead.startswith(
        "The script was killed by SIGKILL\n  rank 0 on algo-1, at step 20 (attempt 1 of 8)"
    )
    assert "Then attempts 2 to 4 failed before their first step: FileNotFoundError" in lead
    assert "The last checkpoint may be unfinished" in lead
    assert "In attempt 4:\nTraceback" in host.reason


@pytest.mark.full
def test_ranks_that_resume_at_different_steps_are_warned_of(cluster):
    stay = "marks.RANK == 0 and step == 15 and (marks.mark('at'), marks.forever())"
    crash = "step == 25 and (marks.await_marks('at'), os._exit(1))"
    script = training(f"attempt == 1 and ({stay}, {crash})")
    job = cluster.run(script, runner="torchrun", ranks=2, settings={"max_restarts": 1, **RESUME})
    (finding,) = record_of(job.expect(0)[0])["findings"]
    assert finding["message"].startswith(
        "The ranks of attempt 2 resumed at different steps, from 10"
    )
    assert finding["message"] in job[0].log


@pytest.mark.parametrize("runner", ["process", "mpi"])
def test_restart_args_come_last_and_only_at_a_restart(cluster, runner):
    script = "import sys\nprint(sys.argv[1:])\nassert sys.argv[3:], 'once'\nraise OSError(sys.argv)"
    settings = {"max_restarts": 1, "restart_args": "--from 'last one' --hf_token=s3cr3t-t0ken"}
    host = cluster.run(script, runner=runner, hyperparameters={"lr": 1}, settings=settings)[0]
    assert host.stdout.decode().splitlines() == [
        "['--lr', '1']",
        "['--lr', '1', '--from', 'last one', '--hf_token=s3cr3t-t0ken']",
    ]
    assert "last one" in host.reason
    assert "s3cr3t" not in host.reason
