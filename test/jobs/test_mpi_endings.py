"""How MPI jobs fail and stop. Every rank but the culprit waits in a collective."""

import textwrap

import pytest
from harness.mpi import PRELUDE, files_left, isolate_files, run_as, start, stub


def fails(statement):
    return f"{PRELUDE}\nif world.rank == 1:\n    {statement}\nworld.Barrier()\n"


def saves(handler):
    """The ranks that run `handler` define `save`."""
    ending = "signal.signal(signal.SIGTERM, save)\nmarks.mark('up')\nmarks.forever()"
    return f"{PRELUDE}\n{textwrap.dedent(handler)}\n{ending}"


def test_an_exception_on_one_of_three_hosts_fails_all_and_leaves_no_files(cluster):
    script = fails("raise KeyError('shard')").replace("rank == 1", "rank == 3")
    job = start(cluster, script, hosts=3, ranks=2, begin=False)
    for host in job.hosts:
        isolate_files(host)
    for host in job.start().expect(1).hosts:
        assert host.reason.startswith("KeyError: 'shard'\n  rank 3 on algo-2, train.py:7 in <m")
    assert files_left(job) == []


@pytest.mark.parametrize(
    ("statement", "code", "headline"),
    [
        ("raise SystemExit(42)", 42, "The script exited with code 42"),
        ("sys.exit('no data')", 1, "The script exited with code 1. Its last line: no data"),
        ("world.Abort(7)", 7, "The script exited with code 7"),
        ("os.kill(os.getpid(), 9)", 137, "The script was killed by SIGKILL"),
    ],
    ids=["exit", "message", "abort", "killed"],
)
def test_the_first_cause_and_its_code_reach_every_host(cluster, statement, code, headline):
    for host in start(cluster, fails(statement), hosts=2).expect(code).hosts:
        first, second = host.reason.splitlines()[:2]
        place = ", train.py:7 in <module>" if "xit(" in statement else ""
        assert first.startswith(headline), host.reason
        assert second == f"  rank 1 on algo-2{place}"


def test_an_exception_behind_a_shell_does_not_wait_in_finalize(cluster):
    files = {"train.py": fails("raise KeyError('shard')")}
    shell = "#!/bin/sh -e\npython train.py\necho done"
    job = start(cluster, shell, program="run.sh", files=files, hosts=2).expect(1)
    assert job[0].reason.startswith("KeyError: 'shard'\n  rank 1 on algo-2")


def test_a_rank_behind_a_shell_that_waits_in_finalize_is_not_cleaning_up(cluster):
    script = f"""{PRELUDE}
import atexit
atexit.register(marks.mark, "finished")
if world.rank:
    marks.await_marks("finished")
    os._exit(3)
"""
    options = {"program": "run.sh", "files": {"train.py": script}, "settings": {"stop_grace": 999}}
    start(cluster, "#!/bin/sh -e\npython train.py\necho done", hosts=2, **options).expect(3)


def test_a_rank_that_ends_early_still_delivers_and_closes_its_files(cluster):
    script = """
        import marks, time
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        if marks.RANK == 1:
            log = open(marks.SHARED / "log", "w")
            log.write("never closed")
            MPI.COMM_WORLD.send("last words", 0)
            marks.mark("sent")
        else:
            marks.await_marks("sent")
            time.sleep(3)  # By now the supervisor counts rank 1 as ended.
            marks.mark("got", MPI.COMM_WORLD.recv(source=1))
            MPI.Finalize()
    """
    job = start(cluster, script, hosts=2).expect(0)
    assert job.marks("got") == {0: "last words"}
    assert (job.shared / "log").read_text() == "never closed"


def test_a_host_that_never_finalizes_does_not_hang_the_others(cluster):
    script = f"{PRELUDE}\nif world.rank == 1:\n    os._exit(0)\n"
    start(cluster, script, hosts=2, settings={"linger": 1}).expect(0)


def test_every_rank_saves_together_on_a_stop(cluster):
    handler = """
        def save(*_):
            time.sleep(2.5)  # mpirun would kill it after about a second.
            marks.mark("saved", world.gather(world.rank))
            sys.exit(0)
    """
    job = start(cluster, saves(handler), hosts=3, ranks=2).wait_for_marks("up", 6)
    job[2].signal()
    assert job.expect(0).marks("saved") == {0: list(range(6)), **dict.fromkeys(range(1, 6))}


@pytest.mark.parametrize("runner", ["mpi", "smddp"])
def test_rank_0_saves_and_exits_while_the_others_are_dead(cluster, runner):
    handler = """
        def save(*_):
            time.sleep(2.5)
            marks.mark("saved")
            sys.exit(0)
        if world.rank:
            save = signal.SIG_DFL
    """
    job = start(cluster, saves(handler), runner=runner, hosts=2, ranks=2, begin=False)
    for host in job.hosts:
        stub(host, "smddprun", '"$@"\nexit $?')
    job.start().wait_for_marks("up", 4).signal()
    assert job.expect(0).marks("saved") == {0: None}
    assert "Rank 0 ended cleanly" in job[1].log


@pytest.mark.parametrize(("handler", "code"), [("SIG_DFL", 143), ("SIG_IGN", 137)])
def test_a_stop_that_nobody_heeds(cluster, handler, code):
    script = saves(f"save = signal.{handler}")
    job = start(cluster, script, hosts=2, settings={"stop_grace": 1 if code == 137 else 60})
    job.wait_for_marks("up", 2).signal()
    assert job.expect(code)[1].reason.startswith("The job was stopped")


def test_a_lost_host_is_named(cluster):
    job = start(cluster, saves("save = signal.SIG_DFL"), hosts=3).wait_for_marks("up", 3)
    job[1].process.kill()
    for host in (job[0], job[2]):
        assert host.wait().code == 1, job.logs()
        assert host.reason.startswith("Lost the host algo-2")


@pytest.mark.parametrize(
    ("program", "package"), [("mpirun", "openmpi-bin"), ("sshd", "openssh-server")]
)
def test_a_missing_program_names_its_package(cluster, program, package):
    job = start(cluster, "pass", hosts=2, begin=False)
    # Every copy on PATH.
    job[1].setup.append(f"while p=$(which {program}); do mount --bind /dev/null $p; done")
    for host in job.start().expect(1).hosts:
        assert f"{program}, which is not installed" in host.reason
        assert f"apt install {package}" in host.reason


def test_an_unknown_user_id_is_explained(cluster):
    job = start(cluster, "pass", hosts=2, begin=False)
    run_as(job[1], 4321, known=False)
    assert "refuses the user id 4321" in job.start().expect(1)[0].reason


@pytest.mark.parametrize(
    ("program", "body", "reason"),
    [
        ("sshd", "echo 'no entropy' >&2; exit 1", "Could not start sshd: no entropy."),
        (
            "ssh-keygen",
            # It announces one key, and serves another.
            'g=/usr/bin/ssh-keygen; $g "$@"; mv key.pub k; rm key; $g "$@"; mv k key.pub',
            "Host key verification failed",
        ),
    ],
    ids=["sshd", "host-key"],
)
def test_ssh_trouble_is_the_reason(cluster, program, body, reason):
    job = start(cluster, "pass", hosts=2, begin=False)
    stub(job[1], program, body)
    for host in job.start().expect(1).hosts:
        assert reason in host.reason


def test_an_option_that_mpirun_refuses_is_named(cluster):
    given = {"sagemaker_mpi_custom_mpi_options": "--no-such-option"}
    for host in start(cluster, "pass", hosts=2, hyperparameters=given).wait().hosts:
        assert host.code != 0
        assert "no-such-option" in host.reason.splitlines()[0]


def test_a_rank_that_saves_beside_a_busy_thread_is_not_taken_to_wait_in_mpi(cluster):
    script = """
        import marks, os, signal, threading, time
        def monitor():
            while True:
                sum(range(500_000)), time.sleep(0.02)
        threading.Thread(target=monitor, daemon=True).start()
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        marks.mark("ready"), marks.await_marks("ready", 2)
        if marks.RANK == 1:
            os._exit(42)
        while not asked:
            time.sleep(0.01)
        time.sleep(4)  # A slow upload, which outlasts the looks for blocked ranks.
        marks.mark("saved")
    """
    assert set(start(cluster, script, hosts=2).expect(42).marks("saved")) == {0}


def test_a_rank_with_a_handler_that_waits_in_mpi_for_a_dead_one_gets_no_grace(cluster):
    script = f"""{PRELUDE}
import signal
signal.signal(signal.SIGTERM, lambda *_: None)
if world.rank:
    marks.await_marks("ready")
    os._exit(42)
marks.mark("ready"), world.Barrier()
"""
    # On one host, as Open MPI 5 itself aborts a rank whose TCP peer dies.
    job = start(cluster, script, ranks=2, settings={"stop_grace": 999}).expect(42)
    assert "Killing: rank 0 on algo-1: it was spinning at one place" in job[0].log
