"""examples/slurm/train.sbatch, as it is, on two nodes of two ranks each."""

import re
import signal
from contextlib import closing

import pytest
from harness.slurm import Slurm

TRAIN = """
    import os, socket, marks, torch
    import torch.distributed as dist

    def load_shard(step):
        if (marks.RANK, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == {crash_at}:
            raise ValueError("shard 17 is corrupt")
        return torch.full((1, 1), marks.RANK + 1.0)

    dist.init_process_group("gloo")
    marks.mark("node", socket.gethostname())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(30):
        x = load_shard(step)
        optimizer.zero_grad()
        (model(x) - 3 * x).square().sum().backward()
        optimizer.step()
    marks.mark("weight", round(model.module.weight.item(), 3))
    marks.mark("restarts", int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    dist.destroy_process_group()
"""
CRASH = TRAIN.format(crash_at=(3, 5, "0"))
SAVE = """
    import signal, time, marks

    got = []
    signal.signal(signal.{name}, lambda number, _: got.append(number))
    marks.mark("ready")
    while not got:
        time.sleep(0.01)
    time.sleep(3)  # The save.
    marks.mark("saved", got)
"""
RESUME = """
    import os, marks
    if os.path.exists(f"{marks.SHARED}/saved.{marks.RANK}"):
        marks.mark("resumed")
        raise SystemExit
""" + SAVE.format(name="SIGTERM")
each_tracking = pytest.mark.parametrize("slurm", ["linuxproc", "cgroup"], indirect=True)


def on_every_rank(value):
    return dict.fromkeys(range(4), value)


def expect_saves(slurm, number):
    """linuxproc signals every process, so a rank hears from Slurm too, unless the two merge."""
    allowed = [[number]] if slurm.tracking == "cgroup" else [[number], [number, number]]
    saved = slurm.hosts.marks("saved")
    assert len(saved) == 4, slurm.logs()
    assert all(got in allowed for got in saved.values()), saved


def expect_stop(slurm, state, number):
    assert slurm.wait() == (state, "143:0"), slurm.logs()
    assert slurm.task_codes == [143, 143]
    for log in slurm.node_logs:
        assert f"The job was stopped ({number.name} on node-" in log, slurm.logs()
    expect_saves(slurm, number)


@pytest.fixture
def slurm(cluster, request):
    with closing(Slurm(cluster, tracking=getattr(request, "param", "linuxproc"))) as slurm:
        slurm.start()
        yield slurm


def test_a_job_trains_and_the_report_reads_it(slurm):
    slurm.submit(TRAIN.format(crash_at=None))
    assert slurm.wait() == ("COMPLETED", "0:0"), slurm.logs()
    assert slurm.hosts.marks("weight") == on_every_rank(3)
    assert sorted(slurm.hosts.marks("node").values()) == ["node-1", "node-1", "node-2", "node-2"]
    report = slurm.run("trainlaunch", "report", f"logs/{slurm.id}")
    for text in ("succeeded (exit code 0)", "2 hosts", "Trained 30 steps"):
        assert text in report


def test_a_crash_gives_its_cause_on_both_nodes(slurm):
    slurm.submit(CRASH)
    assert slurm.wait() == ("FAILED", "1:0"), slurm.logs()
    node = slurm.hosts.marks("node")[3]
    cause = f"ValueError: shard 17 is corrupt\n  rank 3 on {node}, train.py:6 in load_shard"
    assert [cause in log for log in slurm.node_logs] == [True, True], slurm.logs()


def test_slurm_records_the_exit_code_of_the_rank_that_failed_first(slurm):
    slurm.submit(CRASH.replace('raise ValueError("shard 17 is corrupt")', "os._exit(42)"))
    assert slurm.wait() == ("FAILED", "42:0"), slurm.logs()
    assert slurm.task_codes == [42, 42]


def test_a_restart_recovers(slurm):
    slurm.submit(CRASH, "--max-restarts", "1")
    assert slurm.wait() == ("COMPLETED", "0:0"), slurm.logs()
    assert "Restarting all ranks" in slurm.output
    assert slurm.hosts.marks("restarts") == on_every_rank(1)
    assert slurm.hosts.marks("weight") == on_every_rank(3)


@each_tracking
def test_scancel_lets_every_rank_save(slurm):
    slurm.submit(SAVE.format(name="SIGTERM"))
    slurm.wait_for_marks("ready")
    slurm.run("scancel", slurm.id)
    expect_stop(slurm, "CANCELLED", signal.SIGTERM)


def expect_resumption(slurm):
    job = f"JobId={slurm.id}"
    is_requeued = re.compile(r"(?s)JobState=PENDING.*Restarts=1").search
    slurm.wait_until(lambda: is_requeued(slurm.run("scontrol", "show", "job", slurm.id)))
    # It would wait for two minutes. In the very same second, Slurm would refuse its credentials.
    slurm.run("scontrol", "update", job, "StartTime=now+5", "TimeLimit=60")
    assert slurm.wait() == ("COMPLETED", "0:0"), slurm.logs()
    assert slurm.hosts.marks("resumed") == on_every_rank(None)
    assert "The job was stopped (SIGTERM" in slurm.output
    assert "The job succeeded." in slurm.output


@pytest.mark.parametrize("grace", [110, 8], ids=["in time", "killed after its save"])
def test_a_job_saves_ahead_of_its_time_limit_and_is_requeued(slurm, grace):
    slurm.submit(RESUME + "    time.sleep(60)" * (grace < 60), f"--set=stop_grace={grace}")
    slurm.wait_for_marks("ready")
    # Two minutes are less than the script's warning time, so the next check sends the signal.
    slurm.run("scontrol", "update", f"JobId={slurm.id}", "TimeLimit=2")
    expect_resumption(slurm)


def test_a_job_that_is_preempted_saves_and_is_requeued(slurm):
    slurm.submit(RESUME)
    slurm.wait_for_marks("ready")
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    expect_resumption(slurm)


def test_a_job_that_its_owner_stops_is_not_requeued(slurm):
    slurm.submit(SAVE.format(name="SIGTERM"))
    slurm.wait_for_marks("ready")
    slurm.run("scancel", "--signal=TERM", slurm.id)
    expect_stop(slurm, "FAILED", signal.SIGTERM)


@each_tracking
def test_sigusr1_is_a_stop_if_it_is_listed(slurm):
    slurm.submit(SAVE.format(name="SIGUSR1"), "--signals-to-handle", "SIGTERM,SIGUSR1")
    slurm.wait_for_marks("ready")
    slurm.run("scancel", "--signal=USR1", slurm.id)
    expect_stop(slurm, "FAILED", signal.SIGUSR1)


@each_tracking
def test_sigusr1_is_otherwise_only_passed_on(slurm):
    slurm.submit(SAVE.format(name="SIGUSR1"))
    slurm.wait_for_marks("ready")
    slurm.run("scancel", "--signal=USR1", slurm.id)
    assert slurm.wait() == ("COMPLETED", "0:0"), slurm.logs()
    expect_saves(slurm, signal.SIGUSR1)
