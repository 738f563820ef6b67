"""Restarts on hosts that each have their own checkpoint folder."""

import os
import signal
from contextlib import suppress

import pytest
from harness.cluster import ANY_LAUNCHER
from harness.waiting import wait_until

PRELUDE = """
    import os, shutil, signal, sys, threading, time, marks
    from pathlib import Path
    os.chdir("/opt/ml/checkpoints")
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    seen = {str(p): p.is_dir() or p.read_text("latin-1") for p in Path().rglob("*")}
    marks.mark(f"saw{attempt}", seen)

    def save(name, text):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)

    def crash_on(rank):
        marks.mark(f"saved{attempt}")
        marks.await_marks(f"saved{attempt}", int(os.environ["WORLD_SIZE"]))
        os.kill(os.getpid(), 9) if marks.RANK == rank else marks.forever()
"""


def prepare(cluster, script, hosts=2, **settings):
    return cluster.prepare(
        PRELUDE + script,
        runner=ANY_LAUNCHER,
        hosts=hosts,
        settings={"max_restarts": 2, **settings},
        separate_disks=True,
    )


def test_all_hosts_resume_from_the_same_files_at_every_restart(cluster):
    script = """
    def on_stop(*_):
        save("rescued", f"in {attempt}")
        sys.exit(0)

    if attempt < 2:
        if marks.RANK == 0:
            save(f"step-{attempt}/model", "weights")
            save("last", f"of {attempt}")
            shutil.rmtree(f"step-{attempt - 1}", ignore_errors=True)
        if marks.RANK == 2:
            signal.signal(signal.SIGTERM, on_stop)
        crash_on(1)
    """
    job = prepare(cluster, script, hosts=3)
    for host in job.hosts:
        (host.base / "checkpoints/last").write_text("from S3")
    job.start().expect(0)
    for attempt in (0, 1):
        files = {f"step-{attempt}": True, f"step-{attempt}/model": "weights"}
        files |= {"last": f"of {attempt}", "rescued": f"in {attempt}"}
        assert job.marks(f"saw{attempt + 1}") == dict.fromkeys(range(3), files), job.logs()
    assert "Got 3 checkpoint file(s) from algo-1, algo-3" in job[1].log


def test_a_link_to_the_latest_checkpoint_leads_there_on_every_host(cluster):
    script = """
    if not attempt:
        if marks.RANK == 0:
            save("step-8/model", "8")
            os.symlink("step-8", "latest")
            os.symlink(os.path.abspath("step-8"), "absolute")
            os.symlink("/opt/ml/input", "input")
        crash_on(1)
    marks.mark("resumed", [Path(link, "model").read_text() for link in ("latest", "absolute")])
    """
    job = prepare(cluster, script).start().expect(0)
    assert job.marks("resumed") == {0: ["8", "8"], 1: ["8", "8"]}
    assert "their targets are not copied: input." in job[1].log


def test_a_script_that_picks_by_time_picks_the_same_checkpoint_on_every_host(cluster):
    script = """
    if not attempt:
        for step, (rank, name) in enumerate([(1, "c"), (0, "b"), (1, "d"), (0, "a")]):
            if marks.RANK == rank:
                save(f"{name}/model", name)
                time.sleep(0.02)
                marks.mark(f"step{step}")
            marks.await_marks(f"step{step}")
        save("log", str(marks.RANK))
        crash_on(1)
    keys = os.path.getmtime, os.path.getctime
    orders = [sorted(Path().glob(pattern), key=key) for pattern in ("?", "?/model") for key in keys]
    marks.mark("orders", ["".join(path.parts[0] for path in order) for order in orders])
    """
    job = prepare(cluster, script).start().expect(0)
    assert job.marks("orders") == {0: ["cbda"] * 4, 1: ["cbda"] * 4}
    assert [files["log"] for _, files in sorted(job.marks("saw1").items())] == ["0", "1"]
    assert "each keeps its own, though they differ: log." in job[0].log


def test_a_save_from_a_thread_is_shared_though_workers_fork_meanwhile(cluster):
    script = """
    def save_and_rename(opened, forked):
        with open("draft", "w") as file:
            opened.set()
            forked.wait()
            file.write("weights")
        os.rename("draft", "step-8")

    if not attempt:
        if marks.RANK == 0:
            events = opened, forked = threading.Event(), threading.Event()
            saving = threading.Thread(target=save_and_rename, args=events)
            saving.start()
            opened.wait()
            if not os.fork():
                marks.forever()
            forked.set()
            saving.join()
            half = open("step-9", "w")
            print("wei", end="", file=half, flush=True)
        crash_on(0)
    """
    job = prepare(cluster, script, stop_grace=2).start().expect(0)
    files = {"step-8": "weights", "step-9": "wei"}
    assert job.marks("saw1") == {0: files, 1: files}


def slow_copy(cluster, size):
    """A job whose second host is in the middle of sending `last` to the leader."""
    script = f"""
    if not attempt:
        if marks.RANK == 1:
            save("last", "x" * {size})
            save("last.sagemaker-uploading", "")
        crash_on(0)
    """
    job = prepare(cluster, script)
    limit = "qdisc add dev eth0 root tbf rate 8mbit burst 32k latency 20ms"
    job[1].namespace.run("tc", *limit.split())
    folder = job[0].base / "checkpoints"
    (folder / "last").write_text("from S3")
    job.start().wait_for_marks("saved0", 2)
    wait_until(lambda: any(map(is_half_copied, folder.glob("*.sagemaker-ignore"))), job.logs)
    return job


def is_half_copied(path):
    with suppress(FileNotFoundError):
        return path.stat().st_size > 0


def test_a_marker_may_vanish_in_mid_copy(cluster):
    job = slow_copy(cluster, 2_500_000)
    (job[1].base / "checkpoints/last.sagemaker-uploading").unlink()
    files = {"last": "x" * 2_500_000}
    assert job.expect(0).marks("saw1") == {0: files, 1: files}


def assert_not_restarted(job, host, why):
    reason = host.failure
    assert "SIGKILL" in reason.partition("\n")[0], reason
    assert "(attempt 1 of 3)" in reason
    assert why in reason[:1024]
    assert "Restarting" not in host.log
    assert "Attempt 2" not in host.log
    assert job.marks("saw1") == {}


@pytest.mark.parametrize(("limit", "lack"), [("size=64k", "is free"), ("nr_inodes=3", "inodes")])
def test_if_the_copies_do_not_fit_the_job_fails_with_its_first_cause(cluster, limit, lack):
    script = """
    if marks.RANK == 0:
        for name in "abcd":
            save(name, "x" * 50_000)
    crash_on(0)
    """
    job = prepare(cluster, script, hosts=3)
    job[1].setup.append(f"mount -t tmpfs -o {limit} tmpfs /opt/ml/checkpoints")
    job.start().expect(137)
    why = "could not share their checkpoints. The copies do not fit on algo-2"
    for host in job.hosts:
        assert_not_restarted(job, host, why)
        assert lack in host.failure
        assert "share_checkpoints=false" in host.failure
    assert sorted(os.listdir(job[0].base / "checkpoints")) == list("abcd")
    assert os.listdir(job[2].base / "checkpoints") == []


@pytest.mark.parametrize("ending", ["stop", "lost host", "broken link"])
def test_an_end_in_mid_copy_leaves_no_part_of_a_file(cluster, ending):
    job = slow_copy(cluster, 30_000_000)
    leader, sender = job.hosts
    if ending == "stop":
        sender.signal()
        job.expect(143)
    elif ending == "lost host":
        sender.signal(signal.SIGKILL)
        assert_not_restarted(job, leader.wait(), "Lost the host algo-2")
    else:
        break_side_link(sender)
        job.expect(137)
        for host in job.hosts:
            assert_not_restarted(job, host, "has broken")
    folder = leader.base / "checkpoints"
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"last": "from S3"}
    assert job.marks("saw1") == {}


def break_side_link(sender):
    """Reset the connection that has data waiting to be sent, and leave the control link alone."""
    lines = sender.namespace.run("ss", "-Htn", capture_output=True).stdout.splitlines()
    _, _, _, local, _ = max(map(str.split, lines), key=lambda columns: int(columns[2]))
    sender.namespace.run("ss", "-K", "src", local, capture_output=True)


@pytest.mark.full
def test_hosts_that_resume_from_their_own_different_checkpoints_are_ended(cluster):
    script = """
    import torch
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, weight.grad = torch.optim.Adam([weight]), torch.ones(1)
    if attempt:
        optimizer.load_state_dict(torch.load("last.pt"))
    for _ in range(4 + 4 * marks.RANK):
        optimizer.step()
    attempt and marks.forever()
    torch.save(optimizer.state_dict(), "last.pt")
    crash_on(1)
    """
    reason = prepare(cluster, script).start().expect(1)[1].reason
    assert reason.startswith("The ranks resumed at different steps, from 4 to 8, and the hosts")
    assert "(attempt 2 of 3)" in reason
