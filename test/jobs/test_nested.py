"""Scripts that start their own ranks: the cause is found below launchers, parents and helpers."""

import pytest
from harness.cases import in_full
from harness.nested import nested_job

CAUSE = "ValueError: shard 17 is corrupt\n  rank {} on algo-{}, work.py:3 in load\n"
LOAD = """
    def load(rank, faulty):
        if rank == faulty:
            raise ValueError("shard 17 is corrupt")
"""


@pytest.mark.parametrize("launcher", ["torchrun", in_full("spawn"), "fork", "rank-0"])
def test_an_exception_beats_its_victims_and_the_launchers_summary(cluster, launcher):
    # The launcher kills rank 1 in its `finally`, before Python has printed anything.
    body = """
        try:
            load(rank, 1), step()
        finally:
            dist.destroy_process_group()
            if rank == 1:
                marks.forever()
    """
    reason = (
        nested_job(cluster, launcher, body, LOAD, settings={"stop_grace": 2}).expect(1)[0].reason
    )
    assert reason.startswith(CAUSE.format(1, 1))
    assert "memory" not in reason


def test_every_host_names_the_global_rank(cluster):
    job = nested_job(cluster, "fork", "load(rank, 3), step()", LOAD, hosts=2).expect(1)
    for host in job:
        assert host.reason.startswith(CAUSE.format(3, 2))


@pytest.mark.parametrize(
    ("launcher", "death", "headline", "place"),
    [
        ("rank-0", "ctypes.string_at(0)", "was killed by SIGSEGV", ", work.py:2 in work"),
        ("fork", "os.kill(os.getpid(), 9)", "was killed by SIGKILL", ""),
        (
            "fork",
            "sys.exit('no data')",
            "exited with code 1. Its last line: no data",
            ", work.py:2 in work",
        ),
        in_full(
            "torchrun",
            "sys.exit('no data')",
            "exited with code 1. Its last line: no data",
            ", work.py:2 in work",
        ),
    ],
)
def test_a_rank_that_dies_without_an_exception(cluster, launcher, death, headline, place):
    job = nested_job(cluster, launcher, f"rank and {death}\nstep()").wait()
    assert job[0].reason.startswith(f"The script {headline}\n  rank 1 on algo-1{place}\n"), (
        job.logs()
    )
    assert "memory" not in job[0].reason


def test_a_hang_names_the_nested_rank_and_the_restart_ends_well(cluster):
    body = """
        if rank == 1 and not list(marks.SHARED.glob("hung.*")):
            marks.mark("hung")
            time.sleep(3600)
        step()
    """
    settings = {"hang_timeout": 3, "max_restarts": 1}
    log = nested_job(cluster, "fork", body, settings=settings).expect(0)[0].log
    assert "rank 1 did not arrive, and rank 0 waits in all_reduce #2" in log
    assert "rank 1 on algo-1, work.py:4 in work (attempt 1 of 2)" in log


def test_a_process_that_raised_before_it_joined_explains_the_wait(cluster):
    main = """
        import multiprocessing, ranks
        def main(index):
            ranks.main(0 // (1 - index))
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=[index]) for index in range(2)]
        [process.start() for process in processes], [process.join() for process in processes]
    """
    options = {"files": {"train.py": main}, "settings": {"hang_timeout": 2}}
    reason = nested_job(cluster, "fork", "step()", **options).expect(1)[0].reason
    assert reason.startswith("ZeroDivisionError")
    assert "\n  on algo-1, train.py:3 in main" in reason


def test_check_order_reaches_nested_ranks(cluster):
    body = "dist.broadcast(torch.ones(4), 0) if rank else step()"
    job = nested_job(cluster, "fork", body, settings={"check_order": True}).expect(1)
    assert "rank 1 called broadcast(float32[4]) at work.py:2 in work" in job[0].reason


def test_ranks_that_the_script_starts_again_are_not_blamed(cluster):
    main = """
        import os, ranks, torch.multiprocessing as mp
        try:
            mp.start_processes(ranks.main, nprocs=2, start_method="fork")
        except Exception:
            os.environ["AGAIN"] = "1"
        mp.start_processes(ranks.main, nprocs=2, start_method="fork")
    """
    body = """
        load(rank, -1 if "AGAIN" in os.environ else 1), step()
        rank or {}["later"]
    """
    job = nested_job(cluster, "fork", body, LOAD, files={"train.py": main}).expect(1)
    assert job[0].reason.startswith("KeyError: 'later'\n  rank 0 on algo-1")


def test_a_shell_that_goes_on_and_fails_again_gets_both_failures(cluster):
    files = {"go.sh": "python train.py\npython eval.py", "eval.py": "raise KeyError('later')"}
    options = {"files": files, "hyperparameters": {"sagemaker_program": "go.sh"}}
    reason = (
        nested_job(cluster, "fork", "load(rank, 1), step()", LOAD, **options).expect(1)[0].reason
    )
    assert reason.startswith(CAUSE.format(1, 1))
    assert "and then failed: KeyError: 'later' (eval.py:1 in <module>)." in reason


FIT = "def fit():\n    raise ValueError('bad shape')\nfit()"
RUN = """\
import os, subprocess, sys
fit = [sys.executable, "fit.py"]
between = [sys.executable, "-c", f"import subprocess; subprocess.check_call({fit})"]
own_path = {**os.environ, "PYTHONPATH": "/"}
"""


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run(fit, check=True)",
        "subprocess.check_output('python fit.py; exit $?', shell=True, stderr=subprocess.DEVNULL)",
        "subprocess.run(fit, check=True, capture_output=True, env=own_path)",
        "subprocess.run(between, check=True)",
        "subprocess.run(fit, check=True, env={})",
        "sys.exit(subprocess.call(fit))",
        "try: subprocess.check_call(fit)\nfinally: subprocess.run([sys.executable, '-c', '1 / 0'])",
    ],
)
def test_a_childs_exception_is_the_cause(cluster, call):
    job = cluster.run(RUN + call, files={"fit.py": FIT}).expect(1)
    assert job[0].reason.startswith("ValueError: bad shape\n  rank 0 on algo-1, fit.py:2 in fit")


@pytest.mark.parametrize(
    ("then", "headline"),
    [
        ("raise RuntimeError('its own')", "RuntimeError: its own"),
        ("subprocess.run(['false'], check=True)", "CalledProcessError: Command '['false']'"),
        (
            "subprocess.run(fit, env={**os.environ, 'LOCAL_RANK': '-1'}), sys.exit(3)",
            "The script exited with code 3\n",
        ),
        ("sys.exit(3)", "The script exited with code 3\n"),
    ],
)
def test_a_helper_whose_failure_the_script_survived_is_not_blamed(cluster, then, headline):
    job = cluster.run(f"{RUN}subprocess.run(fit)\n{then}", files={"fit.py": FIT}).wait()
    assert job[0].reason.startswith(headline)


def test_a_helper_that_a_shell_survived_is_not_blamed_for_the_next_command(cluster):
    shell = "#!/bin/sh\npython fit.py || true\ncp /nowhere /tmp"
    reason = cluster.run(shell, program="go.sh", files={"fit.py": FIT}).expect(1)[0].reason
    assert reason.startswith("The script exited with code 1")


def test_a_helper_that_raises_runs_none_of_the_files_beside_it(cluster):
    files = {"tools/fit.py": FIT, "tools/select.py": "print('was run')"}
    script = "import os\nassert os.system('python tools/fit.py')"
    log = cluster.run(script, files=files).expect(0)[0].log
    assert "was run" not in log
    assert "less detail" not in log


def test_a_helper_may_import_torch_in_a_thread(cluster):
    # The main thread is inside a module that the probe needs, and goes on to import another.
    helper = """
        import sys, threading, time
        class Slow:
            def find_spec(self, name, *_):
                if name == "selectors" and thread.ident is None:
                    thread.start()
        thread = threading.Thread(target=__import__, args=["torch"])
        sys.meta_path.insert(0, Slow())
        import socket
        thread.join()
    """
    script = (
        "import subprocess, sys\nsubprocess.run([sys.executable, 'tools/helper.py'], check=True)"
    )
    cluster.run(script, files={"tools/helper.py": helper, "tools/torch.py": ""}).expect(0)


def test_our_variable_survives_a_shell_unquoted(cluster):
    shell = '#!/bin/sh\neval "env $(env | grep ^_trainlaunch) true"'
    cluster.run(shell, program="go.sh").expect(0)


def test_a_helper_gets_no_thread_no_socket_and_no_imports(cluster):
    helper = """
        import os, sys
        print(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), *sys.modules)
    """
    script = """
        import marks, subprocess, sys
        seen = [subprocess.check_output([sys.executable, "helper.py"], env=e) for e in (None, {})]
        marks.mark("seen", [output.decode().split() for output in seen])
    """
    ours, plain = cluster.run(script, files={"helper.py": helper}).expect(0).marks("seen")[0]
    assert ours[:2] == plain[:2]
    added = {f"_trainlaunch{part}" for part in ("", ".bootstrap", ".import_hook", ".isolation")}
    assert added <= set(ours) - set(plain) <= {*added, "__future__", "atexit"}


def test_the_log_says_where_the_probe_cannot_get_in(cluster):
    shell = '#!/bin/sh\nenv -i "$(command -v python)" fit.py'
    job = cluster.start(
        shell, program="go.sh", files={"fit.py": "import torch, marks\nmarks.forever()"}
    )
    job[0].wait_for_log("The probe could not get into")
    assert "python fit.py (pid" in job[0].log
