"""What is cleaning up or saving has `stop_grace`, and what we do kill is named."""

import re
import signal
import subprocess
import textwrap

import pytest
from harness import dropin, wait_until
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER

# `save` writes half a file, and the rest when the test says so. `export` writes 4 MB a second.
SAVE = """\
import atexit, itertools, marks, os, signal, subprocess, sys, threading, time
def save(*_):
    with open(marks.BASE / "model/weights.pt", "wb", buffering=0) as file:
        file.write(b"first half, ")
        marks.mark("saving")
        marks.await_marks("go")
        file.write(b"second half")
def export():
    with open(marks.BASE / "model/weights.pt", "wb", buffering=0) as file:
        while not list(marks.SHARED.glob("go.*")):
            file.write(bytes(400_000)), marks.mark("saving"), time.sleep(0.1)
        file.truncate(0), file.seek(0), file.write(b"first half, second half")
def export_shards():
    for shard in itertools.count():
        (marks.BASE / f"model/shard-{shard}").write_bytes(bytes(400_000))
        shard < 10 or marks.mark("saving"), time.sleep(0.1)
        if list(marks.SHARED.glob("go.*")):
            return save()
def idle_then_save(*_):
    marks.mark("saving")
    marks.await_marks("go")
    save()
"""
JOIN = """\
import backend, torch.distributed as dist
dist.init_process_group(backend.NAME)
dist.barrier()
"""
HELD = "is cleaning up or saving"


def script(*parts):
    return SAVE + "".join(textwrap.dedent(part) for part in parts)


def weights(host):
    return (host.base / "model/weights.pt").read_bytes()


def let_finish(job, code, host=0):
    job.mark("go")
    job.expect(code)
    assert weights(job[host]) == b"first half, second half"
    assert "Killing" not in job[host].log


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=idle_then_save).start()",
        "atexit.register(idle_then_save), signal.signal(signal.SIGTERM, lambda *_: sys.exit())",
        "from concurrent.futures import ThreadPoolExecutor as Pool; Pool().submit(save); "
        "sys.excepthook = lambda *_: None",
    ],
    ids=["thread", "atexit", "executor-and-hook"],
)
def test_a_rank_that_has_raised_finishes_its_checkpoint_and_the_others_hear_at_once(cluster, start):
    body = f"""
        if marks.RANK == 0:
            marks.await_marks("up")
            {start}
            raise ValueError("bad batch")
        signal.signal(signal.SIGTERM, lambda *_: (marks.mark("told"), sys.exit()))
        marks.mark("up")
        marks.forever()
    """
    job = cluster.start(script(body), runner=ANY_LAUNCHER, hosts=2).wait_for_marks("told")
    job[1].wait_for_log("Another host has failed: ValueError: bad batch")
    job[0].wait_for_log(HELD)
    let_finish(job, 1)
    assert job[1].reason.startswith("ValueError: bad batch\n  rank 0 on algo-1")


BUSY = {
    "thread": "main = threading.main_thread()\n"
    "threading.Thread(target=lambda: (main.join(), idle_then_save())).start()",
    "atexit": "atexit.register(idle_then_save)",
    "finally": "try:\n    sys.exit()\nfinally:\n    idle_then_save()",
    "except": "try:\n    1 / 0\nexcept ZeroDivisionError:\n    idle_then_save()",
    "one file": "export()",
    "many files": "export_shards()",
}


def test_a_stop_does_not_end_a_script_that_is_busy_and_has_no_handler(cluster):
    # Side by side, as each only waits.
    jobs = {how: cluster.start(script(body)) for how, body in BUSY.items()}
    for job in jobs.values():
        job.wait_for_marks("saving").signal()
    for job in jobs.values():
        job[0].wait_for_log(HELD)
        job.mark("go")
    saved = {how: weights(job.wait()[0]) for how, job in jobs.items()}
    assert saved == dict.fromkeys(BUSY, b"first half, second half")


def test_a_script_gets_the_stop_once_it_has_cleaned_up(cluster):
    job = cluster.start(script(BUSY["except"], "\nmarks.forever()"))
    job.wait_for_marks("saving").signal()
    job[0].wait_for_log(HELD)
    let_finish(job, 143)


TRICKLE = """
    losses = open("/opt/ml/model/losses.json", "w")
    while True:
        print('{"loss": 1}', file=losses, flush=True), marks.mark("up"), time.sleep(0.1)
"""
TRAINING = {
    "a file that trickles": TRICKLE,
    "a loop that retries": """
        while True:
            try: 1 / 0
            except Exception: marks.mark("up"), time.sleep(0.5)
    """,
    "steps in an except block": """
        import torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        try: open("checkpoint")
        except FileNotFoundError:
            while True: optimizer.step(), marks.mark("up"), time.sleep(0.1)
    """,
}


@pytest.mark.parametrize("training", TRAINING)
def test_training_that_is_no_clean_up_gets_the_stop_at_once(cluster, training):
    job = cluster.start(script(TRAINING[training]), settings={"stop_grace": 999})
    job.wait_for_marks("up").signal()
    assert job.expect(143)[0].failure.startswith("The job was stopped (SIGTERM on algo-1).\n")
    assert "Kill" not in job[0].failure
    assert ("perhaps incomplete: /opt/ml/model/losses.json" in job[0].log) == ("file" in training)


@pytest.mark.parametrize(
    ("way_in", "work"),
    [("torchrun", TRICKLE), ("shell", TRICKLE), ("train", "marks.mark('up'), export()")],
    ids=["torchrun", "shell", "train"],
)
def test_ctrl_c_raises_keyboard_interrupt_at_once(cluster, way_in, work):
    body = textwrap.indent(textwrap.dedent(work).strip(), "    ")
    text = script(f"try:\n{body}\nfinally:\n    marks.mark('finally', repr(sys.exc_info()[1]))")
    files, env = {"train.py": text}, {"TRAINLAUNCH_STOP_GRACE": "999"}
    if way_in == "torchrun":
        job = dropin.prepare(cluster, text, env=env)
    elif way_in == "shell":
        shell = "#!/bin/bash\npython train.py | tee log\necho went on"
        job = cluster.prepare(shell, program="run.sh", files=files, env=env)
    else:
        job = cluster.prepare(text, env=env)
    job.start().wait_for_marks("up").signal(signal.SIGINT)
    assert job.expect(143).marks("finally") == {0: "KeyboardInterrupt()"}
    assert "error: The job was stopped (SIGINT on algo-1)" in job[0].log
    assert "went on" not in job[0].log


@pytest.mark.parametrize(
    "work", ["export()", "try: 1 / 0\nfinally: save()"], ids=["bulk", "finally"]
)
def test_a_rank_that_never_finishes_still_gets_the_signal_and_is_named(cluster, work):
    job = cluster.start(script(work), settings={"stop_grace": 1})
    job.wait_for_marks("saving").signal()
    reason = job.expect(143)[0].reason
    assert reason.startswith("The job was stopped")
    assert ("Rank 0 was handling ZeroDivisionError" in reason) == ("1 / 0" in work)
    assert "stop_grace ran out. Open for writing, and perhaps incomplete: /opt/ml/model/w" in reason


def test_a_rank_that_ignores_the_signal_is_not_said_to_be_killed(cluster):
    job = cluster.start(script("signal.signal(signal.SIGTERM, signal.SIG_IGN)\nsave()"))
    job.wait_for_marks("saving").signal()
    job[0].wait_for_log("Stopping")
    with pytest.raises(subprocess.TimeoutExpired):
        job[0].process.wait(3)  # By then its new file no longer holds the signal back.
    let_finish(job, 0)


def test_a_shell_goes_on_after_a_ctrl_c_that_the_script_has_caught(cluster):
    files = {
        "train.py": script("try: marks.mark('up'), marks.forever()\nexcept BaseException: pass")
    }
    job = cluster.start("#!/bin/sh\npython train.py\necho went on", program="run.sh", files=files)
    job.wait_for_marks("up").signal(signal.SIGINT)
    assert job.expect(0)[0].stdout == b"went on\n"


def test_ctrl_c_reaches_the_workers_that_an_interrupted_script_waits_for(cluster):
    body = """
        from concurrent.futures import ProcessPoolExecutor
        def work():
            marks.mark("up"), marks.forever()
        with ProcessPoolExecutor(1) as pool:
            pool.submit(work).result()
    """
    job = cluster.start(script(body), settings={"stop_grace": 999})
    job.wait_for_marks("up").signal(signal.SIGINT)
    job.expect(143)


@pytest.mark.parametrize("work", ["export()", "export_shards()"])
def test_a_hand_written_save_outlives_a_peers_crash(cluster, work):
    body = f"""
        if marks.RANK:
            marks.await_marks("saving")
            raise ValueError("bad batch")
        {work}
        marks.forever()
    """
    job = cluster.start(script(body), runner=ANY_LAUNCHER, ranks=2)
    job[0].wait_for_log(HELD)
    let_finish(job, 1)


def test_a_rank_that_saved_through_a_stop_is_not_blamed_for_missing_its_peers(cluster):
    body = """
        marks.RANK and marks.forever()
        export()
        dist.barrier()
    """
    job = cluster.start(script(JOIN, body), runner=ANY_LAUNCHER, ranks=2)
    job.wait_for_marks("saving").signal()
    job[0].wait_for_log(HELD)
    let_finish(job, 143)


def test_a_victim_is_not_signalled_while_it_saves_in_an_except_block(cluster):
    body = """
        try:
            if marks.RANK:
                dist.destroy_process_group()
                marks.await_marks("saving")
                os._exit(42)
            dist.all_reduce(backend.ones(1))
        except RuntimeError:
            idle_then_save()
    """
    job = cluster.start(script(JOIN, body), runner=ANY_LAUNCHER, hosts=2)
    job[0].wait_for_log(HELD)
    let_finish(job, 42)


@pytest.mark.any_backend
def test_after_a_hang_a_handler_raises_and_an_idle_except_block_saves(cluster):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        try:
            if marks.RANK == 0:
                # Never finished, and its peer will be dead.
                dist.all_reduce(backend.ones(1), async_op=True)
            else:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            marks.forever()
        except ZeroDivisionError:
            time.sleep(6)
            save()
    """
    job = cluster.start(
        script(JOIN, body), runner=ANY_LAUNCHER, ranks=2, settings={"hang_timeout": 2}
    )
    let_finish(job, 1)
    assert job[0].reason.startswith("No progress for 2 s")


@pytest.mark.any_backend
@pytest.mark.parametrize("recorded", ["2000", in_full("0")])
def test_ranks_that_save_together_outlast_a_dead_rank_of_another_group(cluster, recorded):
    body = """
        savers = dist.new_group([0, 1])
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        marks.mark("ready")
        if marks.RANK == 2:
            marks.await_marks("ready", 3)
            os._exit(42)
        while not asked:
            time.sleep(0.01)
        if marks.RANK == 1:
            time.sleep(5)
        dist.barrier(savers)
        marks.mark("saved")
    """
    env = {"TORCH_FR_BUFFER_SIZE": recorded}
    job = cluster.run(script(JOIN, body), runner=ANY_LAUNCHER, ranks=3, env=env).expect(42)
    assert set(job.marks("saved")) == {0, 1}


@pytest.mark.any_backend
def test_a_rank_that_waits_for_a_dead_peer_is_killed_early(cluster):
    body = """
        import backend, torch.distributed as dist
        signal.signal(signal.SIGTERM, print)
        if marks.RANK:
            marks.await_marks("joining")
            raise ValueError("no data")
        log, half = open(marks.BASE / "model/debug.log", "a"), open(marks.BASE / "model/half", "w")
        marks.mark("joining")
        dist.init_process_group(backend.NAME)
        dist.barrier()  # NCCL's ranks meet only here.
    """
    job = cluster.run(script(body), runner=ANY_LAUNCHER, hosts=2, settings={"stop_grace": 999})
    note = (
        "rank 0 on algo-1: it was blocked in a collective with a rank that had failed. "
        f"Open for writing, and perhaps incomplete: {job[0].seen_base}/model/half."
    )
    assert f"Killing: {note}" in job.expect(1)[0].log
    assert job[1].reason.startswith("ValueError: no data")
    assert "Killed" not in job[1].failure


def test_a_rank_that_outlasts_the_grace_is_named_with_its_files(cluster):
    body = """
        signal.signal(signal.SIGTERM, print)
        log = open("/opt/ml/model/debug.log", "a")
        threading.Thread(target=save).start()
        marks.await_marks("saving")
        1 / 0
    """
    host = cluster.run(script(body), settings={"stop_grace": 1}).expect(1)[0]
    assert host.reason.startswith("ZeroDivisionError")
    assert (
        "Killed rank 0 on algo-1: it was still running after stop_grace. "
        "Open for writing, and perhaps incomplete: /opt/ml/model/weights.pt.\n"
    ) in host.reason


UPLOAD = {"upload.py": script("save()"), "wait.py": "import marks\nmarks.await_marks('saving')"}


def test_a_background_child_has_the_grace_after_a_stop(cluster):
    job = cluster.start("#!/bin/sh\npython upload.py &", program="run.sh", files=UPLOAD)
    job[0].wait_for_log("for background processes")
    job.wait_for_marks("saving").signal()
    job[0].wait_for_log("Stopping")
    let_finish(job, 0)


def test_a_background_child_that_outlasts_the_grace_is_named(cluster):
    shell = "#!/bin/sh\npython upload.py &\npython wait.py"
    job = cluster.start(shell, program="run.sh", files=UPLOAD, settings={"stop_grace": 1})
    job[0].wait_for_log("for background processes")
    job.signal()
    closing = job.expect(0)[0].log.partition("trainlaunch: The job was stopped")[2]
    assert "Killed python upload.py (pid " in closing
    assert "after stop_grace. Open for writing, and perhaps incomplete: /opt/ml/model/w" in closing


@pytest.mark.parametrize(
    ("program", "code"),
    [("sleep 999", 143), ("python wait.py; exit 3", 3)],
    ids=["stop", "failure"],
)
def test_a_child_that_holds_our_output_outlives_a_program_that_fails(cluster, program, code):
    shell = f"#!/bin/sh\npython upload.py &\n{program}"
    job = cluster.start(shell, program="run.sh", files=UPLOAD).wait_for_marks("saving")
    if code == 143:
        job.signal()
    job[0].wait_for_log("for background processes")
    let_finish(job, code)


# It takes longer than an idle child is waited for.
EXPORTER = """
    import time
    with open("/opt/ml/model/export", "wb", buffering=0) as file:
        for _ in range(70):
            file.write(bytes(20_000)), time.sleep(0.1)
"""
DETACH = """
    def detach(*command):
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, start_new_session=True, stdout=quiet, stderr=quiet).pid
"""


def test_a_detached_child_that_is_busy_finishes_however_the_rank_has_ended(cluster):
    start = "detach(sys.executable, 'export.py'), detach('sleep', '999')\n"
    jobs = {
        code: cluster.start(
            script(DETACH, start, f"sys.exit({code})"), files={"export.py": EXPORTER}
        )
        for code in (0, 3)
    }
    for code, job in jobs.items():
        assert (job.expect(code)[0].base / "model/export").stat().st_size == 1_400_000
        assert "Killing: sleep 999 (pid " in job[0].log
    assert "Killed" not in jobs[3][0].failure


def test_after_a_success_torchrun_waits_for_a_busy_child_and_leaves_an_idle_one(cluster):
    body = "detach(sys.executable, 'export.py'), detach('sleep', '999')"
    job = dropin.prepare(cluster, script(DETACH, body), files={"export.py": EXPORTER})
    host, after = job[0], "echo $? $(wc -c < /opt/ml/model/export); exec tail -f /dev/null"
    host.command[:0] = ["sh", "-c", f'"$@"; {after}', "-"]
    host.start()
    wait_until(lambda: "tail -f /dev/null" in host.commands(), job.logs)
    assert host.commands() == ["sleep 999", "tail -f /dev/null"]
    assert host.stdout == b"0 1400000\n"
    assert "Left running, as by torchrun: sleep 999 (pid " in host.log


def test_monitors_and_workers_neither_hold_a_failure_up_nor_enter_its_reason(cluster):
    body = """
        import multiprocessing
        from torch.utils.data import DataLoader
        pool = multiprocessing.get_context("fork").Pool(1)
        pool.apply_async(time.sleep, [999])
        batches = iter(DataLoader(range(9), num_workers=2))
        next(batches), next(batches)
        detach("sh", "-c", "while :; do ps aux | tail -1 >> /opt/ml/model/gpu; sleep 1; done")
        subprocess.Popen("sleep 999 > /dev/null 2>&1", shell=True)
        log = open("/opt/ml/model/debug.log", "a")
        os._exit(3)
    """
    host = cluster.run(script(DETACH, body), settings={"stop_grace": 999}).expect(3)[0]
    assert re.fullmatch(r"The script exited with code 3\n  rank 0 on algo-1, .*\n", host.failure)
    assert "warning" not in host.log
