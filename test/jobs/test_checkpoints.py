"""Restarts on hosts that each have their own checkpoint folder."""

import os

from harness.cluster import ANY_ENGINE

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
