"""The real cause is found behind clean-up, victims, wrappers and masks."""

import re
import textwrap

import pytest
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER

START = """\
import backend, datetime, marks, os, signal, sys, time, torch, torch.distributed as dist
def load():
    if marks.RANK == 1:
        raise ValueError("shard 17 is corrupt")
def step(**options):
    dist.all_reduce(backend.ones(4), **options), backend.finish()
dist.init_process_group(backend.NAME)
dist.barrier()
"""
CAUSE = "ValueError: shard 17 is corrupt\n  rank 1 on algo-2, train.py:4 in load\n"


def start(cluster, body, runner=ANY_LAUNCHER, **settings):
    script = START + textwrap.dedent(body).lstrip()
    if runner == "process":
        script = script.replace("backend.NAME", "backend.NAME, rank=marks.RANK, world_size=2")
    return cluster.start(script, runner=runner, hosts=2, settings=settings)


SLOW_FINALLY = """
    try:
        load(), step()
    finally:
        dist.destroy_process_group()
        if marks.RANK:
            marks.await_marks("go")
"""


@pytest.mark.parametrize(
    "runner",
    [
        pytest.param(ANY_LAUNCHER, marks=pytest.mark.any_backend),
        "process",
    ],
)
def test_an_exception_in_a_slow_finally_beats_its_victim(cluster, runner):
    job = start(cluster, SLOW_FINALLY, runner)
    if runner == "process":
        job[0].wait()
    else:
        job[1].wait_for_log("It has raised ValueError: shard 17 is corrupt")
    job.mark("go")
    for host in job.expect(1).hosts:
        assert host.reason.startswith(CAUSE)


@pytest.mark.any_backend
def test_an_exception_whose_finally_never_ends_is_reported_with_its_traceback(cluster):
    job = start(cluster, SLOW_FINALLY, stop_grace=1).expect(1)
    assert job[0].reason.startswith(f"{CAUSE}  It was still cleaning up, at marks.py")
    frame = f'  File "{job[1].seen_base}/code/train.py", line 10, in <module>'
    assert f"{frame}\n    load(), step()" in job[0].log


def test_a_victim_that_only_exits_is_not_the_cause(cluster):
    body = SLOW_FINALLY.replace(
        "finally:", "except RuntimeError:\n        sys.exit(3)\n    finally:"
    )
    assert start(cluster, body, stop_grace=1).expect(1)[0].reason.startswith(CAUSE)


@pytest.mark.parametrize(
    "body",
    [
        in_full("try:\n    load(), step()\nfinally:\n    dist.barrier()"),
        # As Lightning does with `save_on_exception`.
        """
        signal.signal(signal.SIGTERM, lambda *_: None)
        try: load(), step()
        except BaseException:
            dist.barrier()
            raise
        """,
    ],
    ids=["finally", "except-and-handler"],
)
@pytest.mark.any_backend
def test_an_exception_whose_clean_up_blocks_beats_the_hang(cluster, backend, body):
    job = start(cluster, body, hang_timeout=2, stop_grace=999).expect(1)
    assert job[0].failure == job[1].failure
    # NCCL's barrier is an all-reduce, and may complete with the other rank's.
    blocked = r"  Its clean-up then blocked in barrier.* at train\.py:12 in <module>"
    assert re.match(re.escape(CAUSE) + backend.pick(gloo=blocked, nccl=""), job[0].reason)


@pytest.mark.full
def test_an_exception_whose_clean_up_times_out_beats_the_timeouts(cluster):
    body = """
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=5))
        try:
            load(), step(group=hasty)
        finally:
            dist.barrier(hasty)
    """
    assert start(cluster, body).expect(1)[0].reason.startswith(CAUSE)


@pytest.mark.any_backend
def test_an_exception_that_the_script_survives_is_not_blamed(cluster):
    body = """
        try:
            load()
        except ValueError:
            marks.mark("handling"), marks.await_marks("go")
        if marks.RANK == 0:
            marks.await_marks("handling")
            sys.exit(42)
        marks.forever()
    """
    job = start(cluster, body)
    job[1].wait_for_log("is cleaning up")
    job.mark("go")
    assert job.expect(42)[1].reason.startswith("The script exited with code 42\n  rank 0")
    assert "shard 17" not in job[1].log


def test_an_exception_that_is_only_being_handled_comes_after_another_ranks_exit(cluster):
    script = """
        import marks, sys
        if marks.RANK == 0:
            marks.await_marks("handling"), sys.exit(42)
        try:
            raise ConnectionError("flaky mirror")
        except OSError:
            marks.mark("handling"), marks.forever()
    """
    job = cluster.run(script, runner="mpi", ranks=2, settings={"stop_grace": 1}).expect(42)
    assert job[0].reason.startswith(
        "The script exited with code 42\n  rank 0 on algo-1, train.py:3"
    )
    assert "Rank 1 had also raised ConnectionError: flaky mirror (train.py:5" in job[0].reason


def test_a_rank_that_is_only_slow_is_waited_for_and_not_lost(cluster):
    body = """
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=1))
        try: marks.RANK or open("cache")
        except FileNotFoundError: marks.forever()
        step(group=hasty)
    """
    reason = start(cluster, body, stop_grace=1).expect(1)[0].reason
    assert reason.startswith("torch's own timeout ran out: rank 0 did not arrive")
    assert "Rank 1 timed out waiting for rank 0." in reason
    assert "Rank 0 was handling FileNotFoundError" in reason
    assert "lost" not in reason


def test_ddps_long_error_keeps_what_is_about_this_job(cluster):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", "tcp://localhost:2345", rank=0, world_size=1)
        net = torch.nn.Linear(2, 2)
        net.unused = torch.nn.Linear(2, 2)
        net = torch.nn.parallel.DistributedDataParallel(net)
        for _ in range(2):
            net(torch.ones(2)).sum().backward()
    """
    headline = cluster.run(script).expect(1)[0].reason.partition("\n  rank 0")[0]
    assert headline.startswith("RuntimeError: Expected to have finished reduction")
    assert headline.endswith("Parameter indices which did not receive grad for rank 0: 2 3")
    assert "[...]" not in headline


def test_a_stop_does_not_lose_the_exception_behind_which_a_job_is_stuck(cluster):
    script = """
        import marks, signal
        signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            raise ValueError("shard 17 is corrupt")
        finally:
            marks.mark("stuck"), marks.forever()
    """
    job = cluster.start(script, settings={"stop_grace": 1})
    job.wait_for_marks("stuck").signal()
    reason = job.expect(137)[0].reason
    assert reason.startswith("ValueError: shard 17 is corrupt\n  rank 0 on algo-1, train.py:4")
    assert "The job was stopped" in reason


@pytest.mark.any_backend
def test_an_exception_is_the_cause_while_its_shell_cleans_up(cluster):
    shell = """
        #!/bin/sh
        python train.py > /dev/null 2>&1 && exit
        [ $RANK = 0 ] || python -c "import marks; marks.await_marks('go')"
        exit 1
    """
    files = {"train.py": f"{START}load(), step()"}
    job = cluster.start(shell, program="run.sh", files=files, runner=ANY_LAUNCHER, hosts=2)
    job[1].wait_for_log("It has raised ValueError")
    job.mark("go")
    assert job.expect(1)[0].reason.startswith(CAUSE)


def test_an_exception_behind_a_shell_that_redirects_it(cluster):
    shell = "#!/bin/sh\npython fit.py > /dev/null 2>&1"
    job = cluster.run(shell, program="run.sh", files={"fit.py": "raise KeyError(3)"})
    assert job.expect(1)[0].reason.startswith("KeyError: 3\n  rank 0 on algo-1, fit.py:1")


@pytest.mark.any_backend
def test_training_inside_an_except_block_is_not_clean_up(cluster):
    body = """
        try:
            open("checkpoint")
        except FileNotFoundError:
            for _ in range(2):
                step(), time.sleep(999 * marks.RANK)
    """
    job = start(cluster, body, hang_timeout=2, stop_grace=999).expect(1)
    assert job[0].reason.startswith("No progress for 2 s: rank 1 did not arrive")
    assert "FileNotFoundError" not in job[0].log


@pytest.mark.any_backend
def test_a_hang_inside_an_except_block_names_the_exception_and_the_hang(cluster):
    body = "try:\n    load(), step()\nexcept ValueError:\n    marks.forever()"
    reason = start(cluster, body, hang_timeout=2, stop_grace=1).expect(1)[0].reason
    assert reason.startswith(f"{CAUSE}  It was still cleaning up, at marks.py")
    assert "Then: No progress for 2 s: rank 1 did not arrive" in reason


@pytest.mark.any_backend
def test_the_words_of_the_scripts_own_exception_decide_nothing(cluster):
    body = """
        if marks.RANK:
            raise TimeoutError("reading s3://data/nccl-bench/shard17 timed out")
        step()
    """
    assert (
        start(cluster, body)
        .expect(1)[0]
        .reason.startswith(
            "TimeoutError: reading s3://data/nccl-bench/shard17 timed out\n  rank 1 on algo-2"
        )
    )


@pytest.mark.parametrize("python", ["python", "python -I"], ids=["probed", "unprobed"])
def test_the_headline_carries_the_root_of_a_chain(cluster, python):
    script = """
        def load():
            raise OSError("the disk is gone")
        try:
            load()
        except OSError as error:
            raise RuntimeError("training failed") from error
    """
    job = cluster.run(
        f"#!/bin/sh\nexec {python} fit.py", program="run.sh", files={"fit.py": script}
    )
    assert job.expect(1)[0].reason.startswith(
        "RuntimeError: training failed (caused by OSError: the disk is gone)\n"
        "  rank 0 on algo-1, fit.py:2 in load"
    )


@pytest.mark.parametrize(
    ("override", "headline"),
    [
        ("lrr=1", "The script exited with code 1. It said: Could not override 'lrr'."),
        ("lr=0", "ZeroDivisionError: division by zero\n  rank 0 on algo-1, train.py:4 in main"),
    ],
    ids=["mistyped", "exception"],
)
def test_hydras_hint_is_not_the_headline(cluster, override, headline):
    script = """
        import hydra
        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(config):
            1 / config.lr
        main()
    """
    job = cluster.run(script, files={"config.yaml": "lr: 1"}, settings={"args": override})
    assert job.expect(1)[0].reason.startswith(headline)


@pytest.mark.parametrize(
    ("name", "message"),
    [("signature_name", "bad training shard"), ("password", "bad ***ing shard")],
)
def test_masking_spares_places_and_names_that_are_no_secrets(cluster, name, message):
    script = """
        import marks, sys
        def train():
            raise ValueError(f"bad {sys.argv[2]}ing shard")
        train() if marks.RANK else marks.forever()
    """
    job = cluster.run(script, runner="mpi", hosts=2, hyperparameters={name: "train"}).expect(1)
    summary = f"ValueError: {message}\n  rank 1 on algo-2, train.py:3 in train\n"
    assert job[0].reason.startswith(summary)
    assert summary in job[0].log
    assert 'File "/opt/ml/code/train.py", line 3, in train\n' in job[0].failure
    assert ("training shard" in job[0].log + job[0].failure) == (name == "signature_name")
