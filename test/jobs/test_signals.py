"""Stopping, other signals, and what a script leaves running."""

import signal

import psutil
import pytest
from harness import wait_until
from harness.cluster import ENTRYPOINT, STOCK

WAIT = "import marks\nmarks.mark('up')\nmarks.forever()"
SAVER = """
    import marks, signal, sys
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    marks.mark("up")
    while not received:
        marks.time.sleep(0.01)
    marks.mark("saving")
    marks.await_marks("go")
    print("saved")
    marks.mark("saved", len(received))
"""


def stop_and_let_save(job, ranks=1, number=signal.SIGTERM):
    job.wait_for_marks("up", ranks).signal(number)
    job.wait_for_marks("saving", ranks).mark("go")
    job.expect(0)
    assert job.marks("saved") == dict.fromkeys(range(ranks), 1)


@pytest.mark.parametrize(
    ("command", "number"),
    [(ENTRYPOINT, signal.SIGTERM), (STOCK, signal.SIGTERM), (ENTRYPOINT, signal.SIGINT)],
    ids=["entrypoint", "stock", "ctrl-c"],
)
def test_the_script_saves(cluster, command, number):
    job = cluster.start(SAVER, command=command)
    stop_and_let_save(job, number=number)
    assert f"The job was stopped ({number.name} on algo-1)" in job[0].log


def test_every_rank_gets_the_signal_once(cluster):
    stop_and_let_save(cluster.start(SAVER, runner="torchrun", hosts=3, ranks=2), ranks=6)


@pytest.mark.parametrize(
    "shell",
    [
        "#!/bin/sh\npython saver.py\necho after",
        "#!/bin/bash\nexec python saver.py",
        "#!/bin/bash\nset -o pipefail\npython saver.py | tee /dev/null",
        "#!/bin/bash\ntrap 'echo bye' EXIT\nsh -c 'python saver.py; true'",
        "#!/bin/sh\npython saver.py &\nwait $!",
        "#!/bin/bash\ntrap 'kill $p; wait $p; exit' TERM\npython saver.py & p=$!\nwait",
    ],
    ids=["plain", "exec", "pipeline", "exit-trap", "background", "forwarding"],
)
def test_the_signal_gets_past_a_shell(cluster, shell):
    job = cluster.start(shell, program="run.sh", files={"saver.py": SAVER})
    stop_and_let_save(job)
    assert b"saved\n" in job[0].stdout


def test_a_shell_does_not_go_on_after_an_unsaved_stop(cluster):
    job = cluster.start("#!/bin/sh\npython w.py\necho on", program="run.sh", files={"w.py": WAIT})
    job.wait_for_marks("up").signal()
    assert job.expect(143)[0].stdout == b""


def test_rank_0_saves_for_35_s_with_its_workers_while_the_others_are_dead(cluster):
    script = """
        import marks, signal, sys, time
        if marks.RANK == 0:
            from torch.utils.data import DataLoader
            batches = iter(DataLoader(range(1000), num_workers=1))
            next(batches)
            def save(*_):
                time.sleep(35)  # torchrun would kill it after 30 s.
                marks.mark("saved", len(list(batches)))
                sys.exit(0)
            signal.signal(signal.SIGTERM, save)
        marks.mark("up")
        marks.forever()
    """
    job = cluster.start(script, runner="torchrun", hosts=2, ranks=2).wait_for_marks("up", 4)
    job[1].signal()  # On one host only.
    assert job.expect(0).marks("saved") == {0: 999}


def test_unhandled_it_is_143(cluster):
    job = cluster.start(WAIT)
    job.wait_for_marks("up").signal()
    assert job.expect(143)[0].reason.startswith("The job was stopped (SIGTERM on algo-1).")


def test_past_the_grace_it_is_137(cluster):
    job = cluster.start(SAVER, settings={"stop_grace": 0.5})
    job.wait_for_marks("up").signal()
    assert "Rank 0 did not end within stop_grace" in job.expect(137)[0].reason


def test_a_second_ctrl_c_kills(cluster):
    job = cluster.start(SAVER)
    job.wait_for_marks("up").signal(signal.SIGINT)
    job.wait_for_marks("saving").signal(signal.SIGINT)
    job.expect(137)


def test_a_handler_that_fails_is_a_failure(cluster):
    job = cluster.start(f"import signal\nsignal.signal(15, lambda *_: 1 / 0)\n{WAIT}")
    job.wait_for_marks("up").signal()
    reason = job.expect(1)[0].reason
    assert reason.startswith("ZeroDivisionError")
    assert "The job was stopped" in reason


def test_user_signals_are_passed_on_and_end_nothing(cluster):
    script = """
        import marks, signal
        signal.signal(signal.SIGUSR1, lambda *_: marks.mark("usr1"))
        marks.mark("up")
        marks.await_marks("go")
    """
    job = cluster.start("#!/bin/sh\npython s.py; true", program="r.sh", files={"s.py": script})
    job.wait_for_marks("up").signal(signal.SIGUSR2)
    job[0].wait_for_log("Ignored SIGUSR2, as no rank on this host handles it")
    job.signal(signal.SIGUSR1)
    job.wait_for_marks("usr1").mark("go")
    job.expect(0)


def test_pid_1_reaps_orphans(cluster):
    job = cluster.prepare("import marks\nmarks.mark('up')\nmarks.await_marks('go')")
    job[0].setup.append("sh -c 'sleep 999 &'")
    job.start().wait_for_marks("up")
    (orphan,) = (process for process in job[0].processes() if process.name() == "sleep")
    orphan.kill()
    wait_until(lambda: not psutil.pid_exists(orphan.pid))
    job.mark("go")
    job.expect(0)


@pytest.mark.parametrize("ending", ["success", "killed"])
def test_no_process_outlives_the_job(cluster, ending):
    script = """
        import marks, subprocess
        subprocess.run("setsid sleep 999 >/dev/null 2>&1 &", shell=True)
        marks.mark("up")
        marks.await_marks("go")
    """
    # Here PID 1 is another program, whose end would not clean up for us.
    command = ["sh", "-c", '"$@"; exec tail -f /dev/null', "-", *ENTRYPOINT]
    job = cluster.start(script, runner="torchrun", ranks=2, command=command).wait_for_marks("up", 2)
    if ending == "killed":
        job[0].processes()[0].children()[0].kill()
    else:
        job.mark("go")
    wait_until(lambda: len(job[0].processes()) == 1, lambda: str(job[0].processes()))
    assert job[0].processes()[0].is_running()


BACKGROUND = """
    import subprocess, sys
    upload = "import marks; marks.await_marks('go'); print('synced')"
    subprocess.Popen([sys.executable, "-c", upload])
"""


def test_a_background_child_may_finish(cluster):
    job = cluster.start(BACKGROUND)
    job[0].wait_for_log("(linger) for background processes")
    job.mark("go")
    assert job.expect(0)[0].stdout == b"synced\n"


def test_a_background_child_is_named_and_then_killed(cluster):
    log = cluster.run(BACKGROUND, settings={"linger": 1}).expect(0)[0].log
    assert "await_marks" in log.partition("Killing: ")[2]
