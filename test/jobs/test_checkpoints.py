"""Restarts on hosts that each have their own checkpoint folder."""

import os
import signal
from contextlib import suppress

import pytest
from harness.cluster import ANY_ENGINE
from harness.waiting import wait_until

PRELUDE = """
    import os, shutil, signal, sys, marks
    from pathlib import Path
    os.chdir("/opt/ml/checkpoints")
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    marks.mark(f"saw{attempt}", {str(p): p.is_dir() or p.read_text() for p in Path().rglob("*")})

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
        runner=ANY_ENGINE,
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


def test_files_that_were_cut_short_are_left_out(cluster):
    script = """
    def fail_to_save():
        with open("raised", "w") as file:
            file.write("half")
            raise ValueError

    if not attempt:
        file = open(f"open-{marks.RANK}", "w")
        print("half", file=file, flush=True)
        if marks.RANK == 1:
            import multiprocessing
            child = multiprocessing.get_context("fork").Process(target=fail_to_save)
            child.start()
            child.join()
        save(f"whole-{marks.RANK}", "all")
        crash_on(1)
    """
    job = prepare(cluster, script, stop_grace=2).start().expect(0)
    assert {rank: sorted(files) for rank, files in job.marks("saw1").items()} == {
        0: ["open-0", "whole-0", "whole-1"],
        1: ["open-1", "raised", "whole-0", "whole-1"],
    }
    assert "when their process died: open-0, open-1, raised." in job[0].log


def test_copies_that_do_not_fit_are_warned_of_and_the_job_restarts(cluster):
    script = """
    if not attempt:
        if marks.RANK == 0:
            save("small", "x")
            save("large", "x" * 200_000)
        crash_on(0)
    """
    job = prepare(cluster, script)
    job[1].setup.append("mount -t tmpfs -o size=64k tmpfs /opt/ml/checkpoints")
    job.start().expect(0)
    assert job.marks("saw1")[1] == {}
    for host in job.hosts:
        assert "may resume from different points. The copies do not fit on algo-2" in host.log
    assert sorted(os.listdir(job[0].base / "checkpoints")) == ["large", "small"]


@pytest.mark.parametrize("ending", ["stop", "lost host"])
def test_an_end_in_mid_copy_leaves_no_part_of_a_file(cluster, ending):
    script = """
    if marks.RANK == 1:
        save("last", "x" * 30_000_000)
    crash_on(0)
    """
    job = prepare(cluster, script)
    leader, sender = job.hosts
    limit = "qdisc add dev eth0 root tbf rate 8mbit burst 32k latency 20ms"
    sender.namespace.run("tc", *limit.split())
    (leader.base / "checkpoints/last").write_text("from S3")
    supervisor = job.start().wait_for_marks("saved0", 2)[0].processes()[0]
    wait_until(lambda: any("checkpoints/#" in f for f in open_files(supervisor)), job.logs)
    if ending == "stop":
        sender.signal()
        job.expect(143)
    else:
        sender.signal(signal.SIGKILL)
        assert leader.wait().reason.startswith("Lost the host algo-2")
    folder = leader.base / "checkpoints"
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"last": "from S3"}
    assert job.marks("saw1") == {}


def open_files(process):
    """Also those without a name, which psutil leaves out."""
    for link in os.scandir(f"/proc/{process.pid}/fd"):
        with suppress(OSError):
            yield os.readlink(link)
