"""Hosts that are killed or frozen at the worst moment, and what the others make of it."""

import os
import signal
import sys

import pytest
from harness.cluster import ENTRYPOINT

WAIT = "import marks\nmarks.mark('up')\nmarks.forever()"


@pytest.mark.parametrize("runner", ["torchrun", "mpi"])
def test_a_follower_whose_leader_is_killed_in_the_grace_does_not_restart(cluster, runner):
    script = """
        import marks, os, signal
        if marks.RANK == 0:
            signal.signal(signal.SIGTERM, lambda *_: marks.mark("saving"))
        marks.mark("up" + os.environ["TORCHELASTIC_RESTART_COUNT"])
        marks.await_marks("up0", 2)
        if marks.RANK == 1:
            raise ValueError("the first cause")
        marks.forever()
    """
    job = cluster.start(script, runner=runner, hosts=2, settings={"max_restarts": 3})
    job.wait_for_marks("saving")[0].signal(signal.SIGKILL)
    assert job[1].wait().code == 1
    assert job[1].reason.startswith("ValueError: the first cause\n  rank 1 on algo-2")
    assert "Then: Lost the host algo-1" in job[1].reason
    assert "Restarting" not in job[1].log
    assert not job.marks("up1")


@pytest.mark.parametrize("frozen", [0, 2], ids=["leader", "follower"])
def test_all_name_a_host_that_was_frozen_and_so_does_it(cluster, frozen):
    job = cluster.start(WAIT, runner="mpi", hosts=3, settings={"host_timeout": 3})
    processes = job.wait_for_marks("up", 3)[frozen].processes()
    for process in processes:
        process.suspend()
    job[1].wait()
    for process in reversed(processes):
        process.resume()
    for host in job.expect(1).hosts:
        assert host.reason.startswith(f"Lost the host {job[frozen].name}: it was silent for longer")


def test_every_stall_is_explained_and_not_only_the_first(cluster):
    script = """
        import marks, os, time
        def wait_for(name):
            with open(marks.SHARED / name) as pipe:
                pipe.read()
        wait_for("harmless")
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            total = sum(range(1000))
            os.sched_yield()
        wait_for("real")
    """
    quick = "import trainlaunch.job.settings as it, trainlaunch.cli as cli; it._EXPLAIN_AFTER = 2"
    command = [sys.executable, "-c", f"{quick}; cli.main()", "train"]
    job = cluster.prepare(script, runner="torchrun", command=command)
    for name in ("harmless", "real"):
        os.mkfifo(job.shared / name)
    job.start()
    for name, line in (("harmless", 5), ("real", 10)):
        job[0].wait_for_log(f"train.py:{line} in <module>")
        (job.shared / name).write_text("")
    assert job.expect(0)[0].log.count("No progress for 2 s") == 2


def test_the_leader_raises_its_limit_on_descriptors_and_the_script_keeps_its_own(cluster):
    script = """
        import marks, resource
        limits = (resource.prlimit(pid, resource.RLIMIT_NOFILE) for pid in (1, 0))
        marks.mark("limits", list(limits))
    """
    job = cluster.prepare(script, runner="mpi", hosts=2)
    for host in job.hosts:
        host.command = ["prlimit", "--nofile=200:4000", *ENTRYPOINT]
    limits = job.start().expect(0).marks("limits")
    assert limits == {0: [[4000, 4000], [200, 4000]], 1: [[200, 4000], [200, 4000]]}


def test_a_hard_limit_that_is_too_low_is_explained(cluster):
    job = cluster.prepare("pass", runner="torchrun", hosts=2)
    job[0].command = ["prlimit", "--nofile=60:60", *ENTRYPOINT]
    assert "Raise the container's hard limit on open files" in job[0].start().wait().reason
