"""How a process ends is its own affair: its status stands, and what is around it is left alone."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from harness import wait_until
from harness.cases import in_full
from harness.cluster import BIN, ENTRYPOINT, write_files

RUNNERS = pytest.mark.parametrize("runner", ["process", in_full("torchrun"), "mpi"])


def record(host):
    return json.loads((host.base / f"output/data/trainlaunch/{host.name}.json").read_text())


@RUNNERS
def test_an_abort_in_a_thread_ends_a_script_that_has_its_own_faulthandler(cluster, runner):
    script = """
        import ctypes, faulthandler, marks, threading
        def check():
            getattr(ctypes.CDLL(None), "raise")(6)
            marks.mark("ran-on")
        def in_turn():
            begun.acquire()
            check()
            ended.release()
        begun, ended = threading.Lock(), threading.Lock()
        begun.acquire(), ended.acquire()
        faulthandler.enable()
        threading.Thread(target=in_turn).start()
        begun.release()
        ended.acquire()
    """
    # The main thread stays in one frame: faulthandler can crash on one that enters and leaves them.
    job = cluster.run(script, runner=runner).expect(134)
    assert job[0].reason.startswith(
        "The script was killed by SIGABRT\n  rank 0 on algo-1, train.py:3 in check"
    )
    assert not job.marks("ran-on")


def test_turning_faulthandler_off_leaves_the_scripts_handler(cluster):
    script = """
        import faulthandler, signal, sys
        signal.signal(signal.SIGABRT, lambda *_: sys.exit(7))
        faulthandler.disable()
        signal.raise_signal(signal.SIGABRT)
    """
    cluster.run(script).expect(7)


@RUNNERS
@pytest.mark.parametrize("code", [0, 42])
def test_an_excepthook_chooses_the_exit_code(cluster, runner, code):
    script = f"""
        import atexit, marks, sys, time
        if marks.RANK == 0:
            sys.excepthook = lambda *_: sys.exit({code})
            atexit.register(lambda: (time.sleep(1), marks.mark("left")))
            raise KeyError("shard")
        marks.await_marks("left")
        marks.mark("finished")
    """
    hosts = 1 if runner == "process" else 2
    job = cluster.run(script, runner=runner, hosts=hosts).expect(code)
    if code:
        assert job[0].reason.startswith("KeyError: 'shard'\n  rank 0 on algo-1, train.py:5")
    else:
        assert len(job.marks("finished")) == hosts - 1


def test_an_exit_function_chooses_the_exit_code(cluster):
    script = "import atexit, os, time\natexit.register(lambda: (time.sleep(1), os._exit(0)))\n1 / 0"
    assert "The job succeeded" in cluster.run(script).expect(0)[0].log


@RUNNERS
@pytest.mark.parametrize("call", ["setsid", "setpgrp"])
def test_a_script_may_leave_its_process_group_and_is_still_stopped(cluster, runner, call):
    script = f"""
        import marks, os, signal, sys
        os.{call}()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        marks.mark("up")
        marks.forever()
    """
    job = cluster.start(script, runner=runner)
    job.wait_for_marks("up").signal()
    job.expect(0)


def test_a_script_that_signals_its_process_group_hits_nothing_of_ours(cluster):
    job = cluster.run("import os\nos.killpg(0, 9)", runner="torchrun").expect(137)
    assert job[0].reason.startswith("The script was killed by SIGKILL\n  rank 0")


@pytest.mark.parametrize(
    "closing",
    [
        "os.closerange(3, 999)\nfds = [os.open(OWN, os.O_CREAT | os.O_WRONLY) for _ in range(99)]",
        # Even the very numbers that we had. Our thread notices, and gives up its SIGSEGV handler.
        "ours = [int(fd) for fd in os.listdir('/proc/self/fd') if int(fd) > 99]\nassert ours\n"
        "for fd in ours:\n    os.dup2(os.open(OWN, os.O_CREAT | os.O_WRONLY), fd)\n"
        "while int(open('/proc/self/status').read().split('SigCgt:')[1].split()[0], 16) & 1 << 10:"
        "\n    time.sleep(0.01)",
    ],
    ids=["low", "ours"],
)
def test_nothing_of_ours_lands_in_a_descriptor_that_the_script_reused(cluster, closing):
    script = f"import ctypes, os, time\nOWN = '/opt/ml/model/own'\n{closing}\nctypes.string_at(0)"
    host = cluster.run(script).expect(139)[0]
    assert (host.base / "model/own").read_bytes() == b""


LINES = "for n in range({count}):\n    print(n, 'x' * 80)\n"


def test_a_reader_that_pauses_gets_every_line_and_the_reason_does_not_wait(cluster):
    job = cluster.prepare(LINES.format(count=1200) + "print('no data')\nraise SystemExit(3)")
    readable, writable = os.pipe()
    host = job[0].start(stdout=writable)
    os.close(writable)
    # It is logged once we have waited 10 s for the script's own lines.
    host.wait_for_log("trainlaunch: error:")
    assert host.reason.startswith("The script exited with code 3. Its last line: no data")
    with pytest.raises(subprocess.TimeoutExpired):
        host.process.wait(20)
    with open(readable, "rb") as log:
        assert len(log.readlines()) == 1201
    assert "lost" not in job.expect(3)[0].log


def test_output_that_is_given_up_on_is_counted(cluster):
    job = cluster.prepare("import os\nos.write(1, b'x' * 100_000)", settings={"stop_grace": 1})
    readable, writable = os.pipe()
    host = job[0].start(stdout=writable)
    os.close(writable)
    job.expect(0)
    with open(readable, "rb") as log:
        loss = f"{100_000 - len(log.read()):,} bytes of output were lost"
    assert loss in host.log
    assert loss in record(host)["verdict"]["aftermath"]


def test_output_to_a_full_disk_is_counted(cluster):
    job = cluster.prepare("print('x' * 9999)\nraise SystemExit(3)")
    job[0].setup.append("exec >/dev/full")
    assert "10,000 bytes of output were lost" in job.start().expect(3)[0].failure


SLOW_FILTER = 'sleep 1; while read -r line; do sleep 0.001; echo "$line"; done'


@pytest.mark.parametrize("pid_1", [True, False], ids=["pid-1", "below-an-init"])
def test_a_filter_that_train_inherits_gets_to_finish(cluster, pid_1):
    shell = f'exec > >({SLOW_FILTER}; touch /opt/ml/checkpoints/filtered.0); exec "$@"'
    init = '"$@"; until [ -e /opt/ml/checkpoints/filtered.0 ]; do sleep 0.05; done'
    command = [*([] if pid_1 else ["sh", "-c", init, "-"]), "bash", "-c", shell, "-", *ENTRYPOINT]
    job = cluster.run(LINES.format(count=500), command=command).expect(0)
    assert len(job[0].stdout.splitlines()) == 500


def test_a_filter_gets_to_finish_once_another_writer_has_gone(cluster):
    ended = "until [ -e /opt/ml/output/success ]; do sleep 0.05; done"
    shell = f'exec > >({ended}; sleep 4; cat); ({ended}; sleep 1) & exec "$@"'
    job = cluster.run("print('all')", command=["bash", "-c", shell, "-", *ENTRYPOINT])
    assert job.expect(0)[0].stdout == b"all\n"


def test_a_filter_that_run_inherits_gets_to_finish(tmp_path):
    write_files(tmp_path, {"train.py": LINES.format(count=500)})
    shell = f"exec {shlex.quote(str(BIN / 'trainlaunch'))} run train.py > >({SLOW_FILTER})"
    done = subprocess.run(["bash", "-c", shell], cwd=tmp_path, capture_output=True, check=True)
    assert len(done.stdout.splitlines()) == 500


def test_a_killed_keepers_orphans_are_ended_and_inherited_children_are_not(cluster):
    script = """
        import marks, os, subprocess
        subprocess.Popen(["setsid", "sleep", "998"], stdout=subprocess.DEVNULL)
        os.kill(os.getppid(), 9)
        marks.await_marks("go")
    """
    shell = 'bash -c \'sleep 999 & exec "$@"\' - "$@"; exec tail -f /dev/null'
    job = cluster.start(script, command=["sh", "-c", shell, "-", *ENTRYPOINT])
    left = job[0].commands
    wait_until(lambda: left() == ["sleep 999", "tail -f /dev/null"], lambda: str(left()))


@pytest.mark.parametrize(
    ("runner", "warm"),
    [("process", False), in_full("torchrun", False), ("torchrun", True), ("mpi", False)],
)
def test_a_script_that_empties_tmp_is_restarted(cluster, runner, warm):
    script = """
        import marks, os, subprocess
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            subprocess.run("rm -r /opt/ml/tmp/trainlaunch-*", shell=True, check=True)
            raise OSError("once")
    """
    settings = {"max_restarts": 1, "warm_start": warm}
    job = cluster.prepare(script, runner=runner, settings=settings, env={"TMPDIR": "/opt/ml/tmp"})
    (job[0].base / "tmp").mkdir()
    assert "OSError: once" in job.start().expect(0)[0].log
    assert not list((job[0].base / "tmp").glob("trainlaunch-*"))


@pytest.mark.parametrize("runner", ["process", "torchrun"])
def test_with_nothing_writable_only_the_process_runner_runs(cluster, runner):
    job = cluster.prepare("import os\nprint(*os.listdir('/'))", runner=runner)
    job[0].setup += [
        f"mount --rbind {folder} {folder}; mount -o remount,bind,ro {folder}"
        for folder in ("/tmp", "/var/tmp", "/dev/shm", "/opt/ml")
    ]
    host = job.start().expect(0 if runner == "process" else 1)[0]
    if runner == "process":
        assert sorted(host.stdout.decode().split()) == sorted(os.listdir("/"))
    else:
        assert "torchrun needs a folder for temporary files" in host.log


def test_a_save_to_another_checkpoint_folder_gets_no_warning(cluster):
    script = """
        import marks, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: (open("/opt/ml/own/last", "w"), sys.exit()))
        marks.mark("up")
        marks.forever()
    """
    job = cluster.prepare(script, separate_disks=True)
    (job[0].base / "own").mkdir()
    job[0].write_config("checkpointconfig.json", {"LocalPath": "/opt/ml/own"})
    job.start().wait_for_marks("up").signal()
    assert "no file" not in job.expect(0)[0].log


def stall(host, folder):
    """Opening a pipe that nobody reads blocks, as opening a file on a stalled disk does."""
    folder.mkdir(parents=True, exist_ok=True)
    os.mkfifo(pipe := folder / f"{host.name}.part")
    return pipe


def test_a_stalled_disk_holds_up_neither_heartbeats_nor_a_stop(cluster):
    script = """
        import marks, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (marks.mark("saved"), sys.exit()))
        time.sleep(4)  # Longer than host_timeout.
        marks.mark("up")
        marks.forever()
    """
    job = cluster.prepare(script, runner="mpi", hosts=2, settings={"host_timeout": 3})
    stall(job[1], job[1].base / "output/data/trainlaunch")
    job.start().wait_for_marks("up", 2)[1].signal()
    assert len(job.expect(0).marks("saved")) == 2
    assert "The job's record or its reason may be missing" in job[1].log
    assert record(job[0])["verdict"]["stop"] == "SIGTERM on algo-2"


def test_a_disk_that_recovers_gets_the_latest_record(cluster):
    job = cluster.prepare("raise SystemExit(3)")
    pipe = stall(job[0], job[0].base / "output/data/trainlaunch")
    job.start()[0].wait_for_log("trainlaunch: error:")
    pipe.read_bytes()
    assert record(job.expect(3)[0])["verdict"]["exit_code"] == 3


@pytest.mark.parametrize("saver", [None, 1], ids=["nobody", "one-host"])
def test_a_stop_after_which_nothing_was_written_gets_a_warning(cluster, saver):
    script = f"""
        import marks, signal, sys
        def leave(*_):
            if marks.RANK == {saver}:
                open("/opt/ml/model/weights", "w").close()
            sys.exit()
        signal.signal(signal.SIGTERM, leave)
        marks.mark("up")
        marks.forever()
    """
    job = cluster.start(script, runner="mpi", hosts=2).wait_for_marks("up", 2)
    # Files' times are coarse, so wait until a new one is later than the marks.
    clock, marked = job.root / "clock", max(p.stat().st_ctime_ns for p in job.shared.iterdir())
    wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > marked + 10**7)
    job.signal(signal.SIGTERM)
    for host in job.expect(0).hosts:
        assert "Ranks 0-1 ended cleanly" in host.log
        assert ("no file in the model or checkpoint folder changed" in host.log) == (saver is None)
