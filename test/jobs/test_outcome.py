"""The exit code and the reason, on one host."""

import os
import re
import signal
import sys
from contextlib import suppress

import psutil
import pytest
from harness import wait_until
from harness.cgroup import memory_limit
from harness.cluster import ENTRYPOINT, STOCK

WAYS_IN = pytest.mark.parametrize("command", [ENTRYPOINT, STOCK], ids=["entrypoint", "stock"])


@WAYS_IN
def test_success_writes_the_success_file(cluster, command):
    host = cluster.run("print('trained')", command=command).expect(0)[0]
    assert host.stdout == b"trained\n"
    assert sorted(os.listdir(host.base / "output")) == ["data", "success"]


def test_a_job_runs_where_posix_spawn_cannot_start_a_session(cluster):
    as_in_conda = """if True:
        import os, runpy, sys
        def posix_spawn(*arguments, setsid=False, real=os.posix_spawn, **options):
            if setsid:
                raise NotImplementedError
            return real(*arguments, **options)
        os.posix_spawn = posix_spawn
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    script = "import os, psutil; print(psutil.Process(os.getsid(0)).cmdline())"
    job = cluster.run(script, command=[sys.executable, "-c", as_in_conda, *ENTRYPOINT])
    assert b"keeper.py" in job.expect(0)[0].stdout


@WAYS_IN
def test_the_scripts_exit_code_is_the_jobs(cluster, command):
    host = cluster.run("raise SystemExit(42)", command=command).expect(42)[0]
    assert host.reason.startswith("The script exited with code 42\n  rank 0 on algo-1")


@pytest.mark.parametrize(
    ("runner", "call"),
    [
        ("process", "sys.exit(1)"),
        ("process", "raise SystemExit(1)"),
        ("process", "exit(1)"),
        ("process", "os._exit(1)"),
        ("mpi", "sys.exit(1)"),
    ],
)
def test_a_deliberate_exit_has_its_line_and_quotes_no_old_output(cluster, runner, call):
    script = f"""
        import os, sys, time
        def check():
            {call}
        print("rank 0 is starting")
        time.sleep(1.2)
        check()
    """
    reason = cluster.run(script, runner=runner).expect(1)[0].reason
    assert reason.startswith(
        "The script exited with code 1\n  rank 0 on algo-1, train.py:3 in check"
    )


def test_what_was_printed_before_the_last_steps_is_no_cause(cluster):
    script = """
        import sys, time, torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        optimizer.step()
        print("could not find a checkpoint")
        for step in range(30):
            optimizer.step(), time.sleep(0.02)
        sys.exit(1)
    """
    reason = cluster.run(script).expect(1)[0].reason
    assert reason.startswith("The script exited with code 1\n  rank 0 on algo-1, train.py:7 in <m")


def test_an_exit_inside_a_library_has_the_scripts_line(cluster):
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        parser.parse_args(["--lr", "x"])
    """
    assert (
        "'x'\n  rank 0 on algo-1, train.py:4 in <module>" in cluster.run(script).expect(2)[0].reason
    )


def test_the_functions_that_exit_behave_as_built_in_ones(cluster):
    script = """
        import os, pickle, sys
        class App:
            exit, abort = sys.exit, os._exit
        assert pickle.loads(pickle.dumps((sys.exit, os._exit))) == (sys.exit, os._exit)
        try: App().exit(5)
        except SystemExit as end: App().abort(end.code + 1)
    """
    cluster.run(script).expect(6)


def test_an_exit_names_its_message_and_the_exception_that_it_hides(cluster):
    script = """
        import sys
        try: sys.exit(9)
        except SystemExit as caught: assert caught.code == 9
        try: open("data")
        except OSError: sys.exit("no data")
    """
    assert (
        cluster.run(script)
        .expect(1)[0]
        .reason.startswith(
            "The script exited with code 1. Its last line: no data\n"
            "  rank 0 on algo-1, train.py:5 in <module>\n"
            "  It was handling FileNotFoundError: [Errno 2] No such file or directory: 'data' "
            "(train.py:4 in <module>)."
        )
    )


@pytest.mark.parametrize(
    ("death", "said"),
    [
        ("ctypes.string_at(0)", "SIGSEGV\n  rank 0 on algo-1, train.py:5 in decode[,\n]"),
        (
            "os.kill(os.getpid(), 9)",
            "SIGKILL\n  rank 0 on algo-1(, at step .)?\n  It was killed from outside",
        ),
    ],
    ids=["segfault", "killed"],
)
def test_a_dead_loader_worker_has_its_own_place(cluster, death, said):
    script = f"""
        import ctypes, os
        from torch.utils.data import DataLoader
        def decode(batch):
            if batch == [3]:
                {death}
        for batch in DataLoader(range(9), num_workers=2, collate_fn=decode):
            pass
    """
    host = cluster.run(script).expect(1)[0]
    assert re.match(rf"A data-loader worker \(pid \d+\) was killed by {said}", host.reason), (
        host.log
    )
    assert "trainlaunch: warning" not in host.log


@pytest.mark.parametrize("runner", ["process", "torchrun"])
def test_the_reason_starts_with_the_real_exception(cluster, runner):
    script = """
        import sys
        def load():
            return {}["shard"]
        print("handled ValueError", file=sys.stderr)
        for line in range(200):
            print("more", line, file=sys.stderr)
        load()
    """
    host = cluster.run(script, runner=runner).expect(1)[0]
    assert host.reason.startswith("KeyError: 'shard'\n  rank 0 on algo-1, train.py:3 in load")
    assert "Traceback (most recent call last):" in host.failure
    assert "more 199" in host.failure


def test_a_huge_message_and_traceback_leave_room_for_the_place(cluster):
    script = """
        def a(n):
            return b(n - 1)
        def b(n):
            if n < 0:
                raise ValueError("begin " + "x" * 3_000_000 + " end")
            a(n)
        a(400)
    """
    reason = cluster.run(script).expect(1)[0].reason
    assert reason.startswith("ValueError: begin xxx")
    assert "x end\n  rank 0 on algo-1, train.py:5 in b" in reason


def test_the_line_is_the_users_and_not_a_librarys(cluster):
    host = cluster.run("import json\njson.loads('{')").expect(1)[0]
    assert host.reason.startswith("JSONDecodeError: Expecting property name")
    assert "train.py:2 in <module>" in host.reason.splitlines()[1]


def test_a_syntax_error_names_its_line(cluster):
    reason = cluster.run("x = 1\ndef broken(:\n").expect(1)[0].reason
    assert reason.startswith("SyntaxError: invalid syntax\n  rank 0 on algo-1, train.py:2")


def test_a_replaced_excepthook_hides_nothing(cluster):
    script = "import sys\nsys.excepthook = lambda *_: None\nraise OSError('no disk')"
    assert cluster.run(script).expect(1)[0].reason.startswith("OSError: no disk\n")


def test_an_exception_that_a_test_runner_handled_is_no_failure(cluster):
    script = """
        import code, threading, time
        code.InteractiveInterpreter().runsource("1 / 0")
        threading.Thread(target=time.sleep, args=(0.2,)).start()
    """
    cluster.run(script).expect(0)


@pytest.mark.parametrize("hook", ["sys.__excepthook__", "lambda *_: sys.exit(1)"])
def test_a_thread_cannot_keep_a_crashed_script_alive(cluster, hook):
    script = f"""
        import marks, sys, threading
        sys.excepthook = {hook}
        threading.Thread(target=marks.forever).start()
        raise RuntimeError("main is gone")
    """
    host = cluster.run(script, settings={"stop_grace": 0.5}).expect(1)[0]
    assert host.reason.startswith("RuntimeError: main is gone")


def test_a_workers_exception_is_found_inside_its_parents(cluster):
    script = """
        from torch.utils.data import DataLoader
        class Shards:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                raise ValueError("shard 17 is corrupt")
        list(DataLoader(Shards(), num_workers=1))
    """
    reason = cluster.run(script).expect(1)[0].reason
    assert reason.startswith(
        "ValueError: shard 17 is corrupt\n  rank 0 on algo-1, train.py:6 in __g"
    )


def test_gloos_abort_message_is_not_success(cluster):
    script = """
        import sys
        sys.exit("terminate called after throwing an instance of 'gloo::EnforceNotMet'")
    """
    assert "gloo::EnforceNotMet" in cluster.run(script).expect(1)[0].reason


def test_a_finished_script_is_not_aborted_by_a_gloo_thread_that_lags(cluster):
    # In real jobs the thread lags by chance, as it frees the last collective's tensors.
    script = """
        import marks, threading, time, torch, torch.distributed as dist
        def lag(_):
            reduced.set()
            end = time.monotonic() + 0.3
            while time.monotonic() < end:
                pass
            marks.mark("caught-up")
        reduced = threading.Event()
        dist.init_process_group("gloo", rank=marks.RANK, world_size=2)
        if marks.RANK:
            marks.await_marks("waiting")
            dist.all_reduce(torch.ones(1))
        else:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().add_done_callback(lag)
            marks.mark("waiting")
            reduced.wait()
    """
    assert cluster.run(script, hosts=2).expect(0).marks("caught-up") == {0: None}


def test_an_abort_after_the_scripts_end_says_so(cluster):
    script = """
        import os, sys
        class Native:
            __del__ = staticmethod(os.abort)
        sys.freed_at_shutdown = Native()
    """
    reason = cluster.run(script).expect(134)[0].reason
    assert reason.startswith("The script was killed by SIGABRT")
    assert "The script had ended, and Python was shutting down" in reason


def test_a_fatal_error_of_python_is_quoted_and_not_its_list_of_modules(cluster):
    script = "import ctypes, numpy\nctypes.pythonapi.Py_FatalError(b'the heap is corrupt')"
    reason = cluster.run(script).expect(134)[0].reason
    assert reason.startswith(
        "The script was killed by SIGABRT. Fatal Python error: the heap is corrupt\n"
    )
    assert "shutting down" not in reason


SEGFAULT = "import ctypes\ndef read():\n    ctypes.string_at(0)\nread()"


def test_a_segfault_has_its_python_stack(cluster):
    host = cluster.run(SEGFAULT).expect(139)[0]
    assert host.reason.startswith(
        "The script was killed by SIGSEGV\n  rank 0 on algo-1, train.py:3 in read"
    )
    assert "line 4 in <module>" in host.failure


@pytest.mark.parametrize("python", ["exec python", "python"], ids=["entry", "behind-a-shell"])
def test_a_segfault_has_its_stack_though_the_supervisor_was_busy_at_the_start(cluster, python):
    shell = f"""
        #!/bin/sh
        python -c "import marks; marks.mark('up'); marks.await_marks('go')"
        {python} train.py
        exit
    """
    job = cluster.start(shell, program="run.sh", files={"train.py": SEGFAULT}).wait_for_marks("up")
    host = job[0]

    def has_crashed_or_waits():
        with suppress(psutil.Error):
            last = host.processes()[-1]
            if "train.py" in last.cmdline():
                return last.status() == psutil.STATUS_SLEEPING and last.num_threads() == 1
            return "keeper.py" in " ".join(last.cmdline())

    host.signal(signal.SIGSTOP)
    job.mark("go")
    wait_until(has_crashed_or_waits, host.commands)
    host.signal(signal.SIGCONT)
    assert "\n  rank 0 on algo-1, train.py:3 in read" in job.expect(139)[0].reason


def test_sigkill_with_memory_to_spare_is_from_outside(cluster):
    job = cluster.prepare("import marks\nmarks.mark('up')\nmarks.forever()")
    with memory_limit("2G") as join:
        job[0].setup.append(join)
        job.start().wait_for_marks("up")[0].only_rank().kill()
        reason = job.expect(137)[0].reason
    assert reason.startswith("The script was killed by SIGKILL")
    assert "It was killed from outside: not by trainlaunch, and not by the kernel." in reason
    assert "memory" not in reason


def test_the_cgroup_confirms_out_of_memory(cluster):
    job = cluster.prepare("hoard = b'x' * 2**30")
    with memory_limit("200M") as join:
        job[0].setup.append(join)
        reason = job.start().expect(137)[0].reason
    assert reason.startswith("Out of memory: the kernel killed a process.")
    assert "The job had reached the cgroup's limit" in reason


def test_cuda_out_of_memory_gets_advice(cluster):
    script = "import torch\nraise torch.cuda.OutOfMemoryError('CUDA out of memory. Tried 2 GiB')"
    reason = cluster.run(script).expect(1)[0].reason
    assert reason.startswith("Rank 0 ran out of GPU memory at train.py:2.")
    assert "Lower the batch size" in reason


def test_a_program_that_is_not_python(cluster):
    host = cluster.run("#!/bin/sh\necho 'no licence' >&2\nexit 7", program="train.sh").expect(7)[0]
    assert host.reason.startswith("The script exited with code 7. Its last line: no licence")


@pytest.mark.parametrize("preamble", ["", "unset PYTHONPATH"], ids=["probed", "unprobed"])
def test_an_exception_behind_a_shell(cluster, preamble):
    files = {"inner.py": "def step():\n    raise ValueError('bad step')\nstep()"}
    job = cluster.run(f"#!/bin/sh\n{preamble}\npython inner.py", program="run.sh", files=files)
    assert job.expect(1)[0].reason.startswith(
        "ValueError: bad step\n  rank 0 on algo-1, inner.py:2 in step"
    )


def test_an_exception_that_the_shell_handled_is_no_failure(cluster):
    cluster.run("#!/bin/sh\npython -c '1 / 0' || true", program="run.sh").expect(0)


def test_the_scripts_own_failure_file_stays_first(cluster):
    script = "open('/opt/ml/output/failure', 'w').write('Bad labels')\nraise KeyError(3)"
    assert cluster.run(script).expect(1)[0].reason.startswith("Bad labels\n\nKeyError: 3")


FILL_THE_DISK = """
    with open("/opt/ml/output/filler", "wb", buffering=0) as filler:
        while True:
            filler.write(b"x" * 4096)
"""


@WAYS_IN
def test_a_script_that_fills_the_disk_still_gets_its_reason(cluster, command):
    job = cluster.prepare(FILL_THE_DISK, command=["sh", "-c", '"$@"; c=$?; cat "$F"; exit $c', "-"])
    job[0].command += command
    job[0].env["F"] = "/opt/ml/output/failure"
    job[0].setup.append("mount -t tmpfs -o size=1m tmpfs /opt/ml/output")
    assert job.start().expect(1)[0].stdout.startswith(b"The disk at /opt/ml/output is full")


@WAYS_IN
@pytest.mark.parametrize(
    "setup",
    [
        "mount -t tmpfs -o size=4k tmpfs /opt/ml/output; head -c 4096 /dev/zero > /opt/ml/output/x",
        "mount -o remount,bind,ro /opt/ml",
    ],
    ids=["full", "read-only"],
)
def test_failure_on_a_disk_that_takes_nothing(cluster, command, setup):
    job = cluster.prepare("raise KeyError('lost')", command=command)
    job[0].setup.append(setup)
    log = job.start().expect(1)[0].log
    assert "trainlaunch: error: KeyError: 'lost'" in log
    assert "Could not write /opt/ml/output/failure" in log


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("redirect", [">&- 2>&-", ">/dev/full 2>&1"], ids=["closed", "full"])
def test_a_dead_log_changes_no_outcome(cluster, redirect, code):
    job = cluster.prepare(f"print('x' * 1_000_000)\nraise SystemExit({code})")
    job[0].setup.append(f"exec {redirect}")
    host = job.start().expect(code)[0]
    assert (host.base / "output" / ("failure" if code else "success")).exists()


def test_a_log_whose_reader_left_changes_no_outcome(cluster):
    job = cluster.prepare("print('x' * 1_000_000)\nraise SystemExit(3)")
    readable, writable = os.pipe()
    os.close(readable)
    job[0].start(stdout=writable)
    os.close(writable)
    job.expect(3)


def with_a_bug_in(function, error="ZeroDivisionError"):
    sabotage = (
        "from unittest import mock; from trainlaunch.cli import main; "
        f"mock.patch({function!r}, side_effect={error}('planted')).start(); main()"
    )
    return [sys.executable, "-c", sabotage, "train"]


@pytest.mark.parametrize(
    "broken",
    [
        "trainlaunch.job.reading.build_job",
        "trainlaunch.supervisor.prepare.make_plans",
        "trainlaunch.supervisor.failures.explain",
        "trainlaunch.supervisor.failures.Failures.summary",
        "trainlaunch.coordinator.controller.judge_failure",
        "trainlaunch.supervisor.work.log_banner",
    ],
)
def test_a_bug_of_ours_is_a_failure(cluster, broken):
    script = "raise SystemExit(5)" if broken.endswith("explain") else "pass"
    job = cluster.run(script, command=with_a_bug_in(broken))
    assert job[0].code != 0
    assert job[0].reason.startswith("A bug in trainlaunch: ZeroDivisionError: planted")


@pytest.mark.parametrize(
    "broken",
    [
        "ranks.meters.Meters.report",
        "metrics.aggregator.Aggregator.begin_attempt",
        "metrics.aggregator.Aggregator.note_end",
        "metrics.aggregator.Aggregator.training",
    ],
)
def test_a_bug_in_the_metrics_costs_only_the_figures(cluster, broken):
    job = cluster.run("pass", command=with_a_bug_in(f"trainlaunch.{broken}")).expect(0)
    assert job[0].log.count("progress is no longer followed (ZeroDivisionError('planted'))") == 1


def test_nor_does_it_cut_the_probe_off(cluster):
    script = """
        import sys
        def give_up():
            sys.exit(3)
        import marks, torch
        give_up()
    """
    command = with_a_bug_in("trainlaunch.ranks.meters.Meters._note_message", "KeyError")
    host = cluster.run(script, command=command).expect(3)[0]
    assert "train.py:3 in give_up" in host.reason
    assert "progress is no longer followed (KeyError('planted'))" in host.log


def test_a_bug_in_explaining_a_stall_costs_only_the_watch(cluster):
    command = with_a_bug_in("trainlaunch.ranks.watch.Watch.states")
    command[2] = f"import trainlaunch.job.settings as it; it._EXPLAIN_AFTER = 1; {command[2]}"
    job = cluster.start("import marks\nmarks.await_marks('go')", command=command)
    job[0].wait_for_log("no longer watched for hangs (ZeroDivisionError('planted'))")
    job.mark("go")
    job.expect(0)


def test_a_forked_childs_abort_is_not_its_parents(cluster):
    script = """
        import os, time
        if os.fork() == 0:
            os.abort()
        os.wait()
        time.sleep(1.5)
    """
    assert "less detail" not in cluster.run(script).expect(0)[0].log


@pytest.mark.parametrize(
    "ending", ["exec python -c 'import os; os.kill(os.getpid(), 9)'", "kill -9 $$"]
)
def test_an_exception_that_the_shell_handled_is_not_the_cause(cluster, ending):
    job = cluster.run(f"#!/bin/sh\npython -c 'import apex'\n{ending}", program="run.sh")
    assert job.expect(137)[0].reason.startswith("The script was killed by SIGKILL")
