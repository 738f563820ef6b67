"""`trainlaunch status` and `report` on jobs that still run, and the last lines of the log."""

import json
import os
import re
import subprocess

import pytest
from harness import dropin
from harness.cluster import BIN
from harness.gpus import COMPUTING, StandInGpus
from harness.waiting import wait_until

from trainlaunch.supervisor.torchrun.own_options import FLAGS

TRAINING = """
    import os, time, torch, torch.distributed as dist, marks

    def read_batch(step):
        if step == 40 and marks.RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] in "{when}":
            {fault}
        time.sleep(0.03)
        return torch.randn(4, 8)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(60):
        model(read_batch(step)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
"""
CORRUPT = "raise ValueError('shard 17 is corrupt')"


def command(*arguments, **options):
    run = [BIN / "trainlaunch", *map(str, arguments)]
    return subprocess.run(run, capture_output=True, text=True, **options)


def status_when(folder, condition):
    seen = {}

    def holds():
        seen.update(json.loads(command("status", folder, "--json").stdout or "{}"))
        return seen and condition(seen)

    wait_until(holds, lambda: seen)
    return seen


def start(cluster, fault, *options, when="0", hosts=2):
    script = TRAINING.format(fault=fault, when=when)
    ranks = f"--nproc-per-node={2 // hosts}"
    logs = "--log-dir=/opt/ml/checkpoints/logs"
    job = dropin.prepare(
        cluster, script, *dropin.C10D * (hosts - 1), ranks, logs, *options, hosts=hosts
    )
    return job.start(), job.shared / "logs"


def test_a_job_is_shown_as_it_waits_stalls_and_ends(cluster):
    job, logs = start(cluster, "marks.await_marks('go')")
    now = status_when(
        logs, lambda it: [rank["state"] for rank in it["ranks"]] == ["waiting", "no step"]
    )
    assert (now["state"], now["attempt"], now["step"], now["stalled_since"]) == (
        "running",
        1,
        40,
        None,
    )
    assert 0.03 < now["step_seconds"] < 1
    waiter, late = now["ranks"]
    assert {waiter["host"], late["host"]} == {"algo-1", "algo-2"}
    assert (waiter["place"], late["step"]) == ("train.py:13 in <module>", 40)
    assert late["place"].endswith(" in await_marks")
    assert late["step_age"] > 5
    assert late["memory"] > 50e6
    assert "train.py:6 in read_batch" in [line["place"] for line in now["lines"]]

    status_when(logs, lambda it: it["stalled_since"])
    for shown in (command(name, logs).stdout for name in ("status", "report")):
        assert ": running, but stalled" in shown
        assert re.search(r"no progress since \d{4}-.* UTC, [\d.]+ s ago|min \d+ s ago", shown)
        assert re.search(
            r"1 +algo-\d +no step +40 +.* ago +[\d.]+ MiB +marks.py:\d+ in await_m", shown
        )
        assert not re.search(r"in all,|killed|% pauses|\(running\)|No rank was found", shown)

    watching = subprocess.Popen(
        [BIN / "trainlaunch", "status", logs, "--watch", "--json"], stdout=subprocess.PIPE
    )
    assert json.loads(watching.stdout.readline())["state"] == "running"
    job.mark("go")
    job.expect(0)
    last = json.loads(watching.communicate(timeout=60)[0].splitlines()[-1])
    assert (last["state"], last["step"], last["stalled_since"]) == ("succeeded", 60, None)


def test_watching_begins_before_the_job_does(tmp_path):
    watch = [BIN / "trainlaunch", "status", tmp_path / "logs", "--watch", "--json"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watching:
        assert watching.stderr.readline().startswith(b"Waiting for a record")
        line = ["--standalone", "--local-addr=127.0.0.1", "--log-dir=logs", "--no-python", "true"]
        command("torchrun", *line, cwd=tmp_path, env={**os.environ, "HOME": str(tmp_path)})
        assert json.loads(watching.communicate()[0].splitlines()[-1])["state"] == "succeeded"


def test_one_traceback_of_ours_and_last_lines_that_tell_all(cluster):
    job, logs = start(cluster, CORRUPT, "--max-restarts=2", when="012")
    job.expect(1)
    # Each attempt has the rank's own, and the leader adds one at the end.
    assert sum(host.log.count(CORRUPT) for host in job.hosts) == 3 + 1
    (folder,) = logs.glob("*/trainlaunch")
    for host in job.hosts:
        ours = [line for line in host.log.splitlines() if "trainlaunch: " in line]
        assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d trainlaunch: ", it) for it in ours)
        tail = "\n".join(host.stderr.decode().splitlines()[-10:])
        assert "error: ValueError: shard 17 is corrupt\n" in tail
        assert "train.py:5 in read_batch, at step 40 (attempt 3 of 3)" in tail
        assert "The job was restarted twice" in tail
        assert tail.endswith(f"trainlaunch report /opt/ml/checkpoints/logs/{folder.parent.name}")
    # torchrun's folders have the job's name in theirs.
    assert all(folder.parent.name in it.name for it in logs.iterdir())
    whole = json.loads(command("report", logs, "--json").stdout)
    assert (whole["state"], whole["exit_code"], len(whole["attempts"])) == ("failed", 1, 3)
    assert {record["host"] for record in whole["records"]} == {"algo-1", "algo-2"}


def test_a_success_after_a_restart_says_so_in_plain_words(cluster):
    job, logs = start(cluster, CORRUPT, "--set", "max_restarts=1", hosts=1)
    closing = job.expect(0)[0].stderr.decode().rpartition("trainlaunch: ")[2]
    assert closing.startswith(
        "The job succeeded.\n  The job was restarted once, after:\n    Attempt 1: ValueError: shard"
    )
    assert "\n  Found while it ran:\n    Attempt 2 started over. 40 steps (" in closing
    assert re.search(r"Trained 100 steps in all, at [\d.]+ ms a step", job[0].log)
    assert "train, attempt 1: ValueError: shard 17" in command("status", logs).stdout


@pytest.mark.parametrize("options", [[], ["--log-dir", "logs"]])
def test_with_no_argument_it_finds_the_users_latest_job(tmp_path, options):
    for name in ("home", "work", "elsewhere", "tmp"):
        (tmp_path / name).mkdir()
    env = {**os.environ, "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    env.pop("XDG_STATE_HOME", None)
    here = {"cwd": tmp_path / "elsewhere", "env": env}
    assert "no other job of yours is known" in command("status", **here).stderr
    for program, state in (("true", "succeeded"), ("false", "failed")):
        line = ["--standalone", "--local-addr=127.0.0.1", *options, "--no-python", program]
        command("torchrun", *line, cwd=tmp_path / "work", env=env)
        assert json.loads(command("status", "--json", **here).stdout)["state"] == state


@pytest.mark.full
def test_a_job_that_counts_no_steps_stays_fresh_and_a_killed_one_goes_stale(cluster):
    job = cluster.start("import marks; marks.forever()", settings={"progress": False})
    first = status_when(job[0].base, lambda it: it["ranks"])
    status_when(job[0].base, lambda it: it["updated"] > first["updated"] + 5)
    job[0].kill()
    last = status_when(job[0].base, lambda it: it["state"] != "running")
    assert last["state"] == last["ranks"][0]["state"] == "unknown"


@pytest.mark.full
def test_a_ranks_gpu_is_shown(cluster, tmp_path):
    script = """
        import time, torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        while not time.sleep(0.1):
            optimizer.step()
    """
    host = cluster.start(script, env=StandInGpus(tmp_path / "driver", COMPUTING).environ)[0]
    now = status_when(host.base, lambda it: it["ranks"] and it["ranks"][0]["gpu_load"])
    assert now["ranks"][0]["state"] == "training"


def test_set_knows_which_of_torchruns_options_take_no_value():
    from torch.distributed.run import get_args_parser

    actions = [action for action in get_args_parser()._actions if action.nargs == 0]
    assert {name.replace("_", "-") for it in actions for name in it.option_strings} <= set(FLAGS)


def test_help_names_our_settings_after_torchruns_options():
    text = command("torchrun", "--help", check=True).stdout
    parts = ["--nproc-per-node", "--set NAME=VALUE", "hang_timeout", "on_event"]
    assert sorted(parts, key=text.index) == parts
