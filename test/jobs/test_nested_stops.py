"""Scripts that start their own ranks: a stop reaches each of them once, with the whole grace."""

import signal
import textwrap

import pytest
from harness.cases import in_full
from harness.nested import LAUNCHERS, nested_job

SAVE = """
    def save_on_a_stop(then=lambda: None):
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        marks.mark("ready")
        while not signals:
            time.sleep(0.01)
        then()
        marks.mark("saved", len(signals))
"""


def stopped(cluster, launcher, body, **options):
    job = nested_job(cluster, launcher, body, SAVE, **options).wait_for_marks("ready", 2)
    job.signal()
    return job


@pytest.mark.parametrize("launcher", ["torchrun", in_full("spawn")])
def test_every_rank_saves(cluster, launcher):
    job = stopped(cluster, launcher, "save_on_a_stop(step)")
    job.expect(0)
    assert job.marks("saved") == {0: 1, 1: 1}
    assert "Ranks 0-1 ended cleanly." in job[0].log
    assert (job[0].base / "model/next-line").exists() == (launcher == "torchrun")


@pytest.mark.parametrize("launcher", [in_full("torchrun"), "fork"])
def test_a_launcher_does_not_end_a_save_because_another_rank_has_died(cluster, launcher):
    # Rank 0 outlasts many of the launcher's looks at rank 1.
    body = """
        if rank == 0:
            return save_on_a_stop(lambda: time.sleep(2))
        marks.mark("ready"), marks.forever()
    """
    job = stopped(cluster, launcher, body).expect(0)
    assert job.marks("saved") == {0: 1}
    assert "Rank 0 ended cleanly." in job[0].log


@pytest.mark.parametrize("launcher", ["torchrun", "fork", in_full("rank-0")])
def test_unhandled_it_is_143(cluster, launcher):
    job = stopped(cluster, launcher, "marks.mark('ready'), marks.forever()").expect(143)
    assert "No rank handled SIGTERM" in job[0].reason
    assert "Killed" not in job[0].reason


def test_a_handler_that_fails_is_the_failure(cluster):
    job = stopped(cluster, "fork", "save_on_a_stop(lambda: rank and 1 / 0)").expect(1)
    assert job[0].reason.startswith("ZeroDivisionError: division by zero\n  rank 1 on algo-1")
    assert job.marks("saved") == {0: 1}


def test_a_rank_that_outlasts_the_grace_is_named(cluster):
    body = "save_on_a_stop(marks.forever if rank else step)"
    recorder = {"TORCH_FR_BUFFER_SIZE": "2000"}  # torch 2.9 has it off by default.
    job = stopped(cluster, "fork", body, settings={"stop_grace": 5}, env=recorder).expect(137)
    assert "Ranks 0-1 did not end within stop_grace" in job[0].reason
    assert "rank 1 is at marks.py" in job[0].reason
    assert "rank 0 waits in all_reduce #2 at ranks.py" in job[0].reason


def test_a_parent_with_a_handler_is_signalled_alone(cluster):
    main = """
        import marks, ranks, signal, torch.multiprocessing as mp
        started = mp.start_processes(ranks.main, nprocs=2, start_method="fork", join=False)
        signal.signal(signal.SIGTERM, lambda *_: marks.mark("told"))
        marks.mark("listening")
        while not started.join():
            pass
    """
    body = "marks.await_marks('listening'), marks.mark('ready'), marks.await_marks('told'), step()"
    stopped(cluster, "fork", body, files={"train.py": main}).expect(0)


def test_ranks_whose_parent_keeps_the_stop_to_itself_get_it_before_the_grace_is_over(cluster):
    main = "import signal\nsignal.signal(signal.SIGTERM, print)\n" + textwrap.dedent(
        LAUNCHERS["fork"]
    )
    options = {"files": {"train.py": main}, "settings": {"stop_grace": 5}}
    job = stopped(cluster, "fork", "save_on_a_stop(), os._exit(0)", **options).wait()
    assert job.marks("saved") == {0: 1, 1: 1}


def test_user_signals_reach_the_ranks(cluster):
    body = """
        signal.signal(signal.SIGUSR1, lambda *_: marks.mark("told"))
        marks.mark("ready"), marks.await_marks("told", 2)
    """
    job = nested_job(cluster, "fork", body).wait_for_marks("ready", 2)
    job.signal(signal.SIGUSR1)
    job.expect(0)


HANDLES = """
    import marks, signal, sys
    signal.signal(signal.SIGTERM, lambda *_: (marks.mark("saved"), sys.exit()))
    marks.mark("ready"), marks.forever()
"""


@pytest.mark.parametrize(
    "script",
    [
        "subprocess.run(fit, check=True, capture_output=True)",
        "os.system('python fit.py')",
        "for line in subprocess.Popen(fit, stdout=subprocess.PIPE).stdout: pass",
    ],
)
def test_a_stop_goes_past_a_parent_without_a_handler(cluster, script):
    start = "import marks, os, subprocess, sys\nfit = [sys.executable, 'fit.py']\n"
    job = cluster.start(start + script, files={"fit.py": HANDLES})
    job.wait_for_marks("ready").signal()
    assert job.expect(0).marks("saved")


def test_a_stop_goes_past_an_installed_launcher_of_one_process(cluster):
    # As `accelerate launch` has it. That is run among the frameworks.
    launcher = """
        import signal, subprocess, sys
        signal.signal(signal.SIGTERM, lambda *_: (child.kill(), sys.exit(143)))
        child = subprocess.Popen([sys.executable, *sys.argv[1:]])
        sys.exit(child.wait())
    """
    files = {"fit.py": HANDLES, "site-packages/launch.py": launcher}
    job = cluster.start(
        "#!/bin/sh\npython site-packages/launch.py fit.py", program="go.sh", files=files
    )
    job.wait_for_marks("ready").signal()
    assert job.expect(0).marks("saved")


@pytest.mark.parametrize(
    "script",
    [
        "subprocess.run(fit), marks.forever()",
        "for trial in 'ab': subprocess.run([*fit, trial])",
        "subprocess.Popen(fit, stdout=-3, stderr=-3), subprocess.run(['sleep', '3600'])",
    ],
)
def test_a_stop_that_a_helper_handles_still_ends_the_script(cluster, script):
    start = "import marks, subprocess, sys\nfit = [sys.executable, 'fit.py']\n"
    settings = {"stop_grace": 4}
    job = cluster.start(start + script, files={"fit.py": HANDLES}, settings=settings)
    job.wait_for_marks("ready").signal()
    assert job.expect(143).marks("saved")


def test_a_trap_that_passes_the_stop_to_torchrun_gets_it_alone(cluster):
    shell = """
        #!/bin/bash
        trap 'kill $pid; wait $pid; exit 0' TERM
        torchrun --nproc-per-node 2 ranks.py & pid=$!
        wait $pid
    """
    body = "save_on_a_stop(lambda: time.sleep(1))"
    job = stopped(cluster, "torchrun", body, files={"go.sh": shell}).expect(0)
    assert job.marks("saved") == {0: 1, 1: 1}


def test_ranks_that_had_finished_do_not_make_a_stop_a_success(cluster):
    main = LAUNCHERS["fork"] + "    import marks; marks.mark('done'), marks.forever()"
    job = nested_job(cluster, "fork", "step()", files={"train.py": main}).wait_for_marks("done")
    job.signal()
    job.expect(143)


def test_a_stop_goes_past_timeout(cluster):
    files = {"go.sh": "timeout 1h python train.py"}
    options = {"files": files, "hyperparameters": {"sagemaker_program": "go.sh"}}
    job = stopped(cluster, "fork", "save_on_a_stop(step)", **options).expect(0)
    assert job.marks("saved") == {0: 1, 1: 1}


def test_a_handler_that_exits_with_143_is_not_told_that_there_was_none(cluster):
    job = stopped(cluster, "fork", "save_on_a_stop(), sys.exit(143)").expect(143)
    assert "The script handled SIGTERM, but did not then exit with code 0." in job[0].reason
