"""The script's output, and ours."""

import re

import pytest
from harness import wait_until
from harness.cluster import ANY_LAUNCHER, ENTRYPOINT, STOCK

PAYLOAD = (
    "".join(f"    línea {n} ✓ \n" for n in range(20_000)).encode()
    + b"\xff\xfe invalid \x00\n\n\r 10%\r 20%\n"
    + b"x" * 3_000_000
    + b"\nno newline"
)


@pytest.mark.parametrize("runner", ["process", "torchrun"])
def test_both_streams_arrive_byte_for_byte(cluster, runner):
    script = """
        data = open("payload", "rb").read()
        open(1, "wb").write(data)
        open(2, "wb").write(data[::-1])
    """
    quiet = {"sagemaker_container_log_level": 40}
    job = cluster.run(script, runner=runner, files={"payload": PAYLOAD}, hyperparameters=quiet)
    assert job.expect(0)[0].stdout == PAYLOAD
    assert job[0].stderr == PAYLOAD[::-1]


def test_half_a_line_shows_at_once(cluster):
    job = cluster.start("import marks\nprint('loading', end='')\nmarks.await_marks('go')")
    wait_until(lambda: job[0].stdout == b"loading", job.logs)
    job.mark("go")
    job.expect(0)


@pytest.mark.parametrize("prefix", [False, True])
def test_lines_of_ranks_do_not_tear(cluster, prefix):
    script = """
        import marks
        marks.mark("up")
        marks.await_marks("up", 3)
        for n in range(600):
            print(marks.RANK, n, str(marks.RANK) * (300_000 if n % 100 == 0 else 50))
    """
    job = cluster.run(script, runner=ANY_LAUNCHER, ranks=3, settings={"log_prefix": prefix}).expect(
        0
    )
    lines = job[0].stdout.decode().splitlines()
    assert len(lines) == 1800
    for rank in "012":
        start = f"[algo-1 rank {rank}] {rank} " if prefix else f"{rank} "
        expected = [f"{start}{n} {rank * (300_000 if n % 100 == 0 else 50)}" for n in range(600)]
        assert [line for line in lines if line.startswith(start)] == expected


def test_an_unfinished_line_does_not_silence_other_ranks(cluster):
    script = """
        import marks
        print("working", end="") if marks.RANK == 0 else (marks.await_marks("next"), print("other"))
        marks.await_marks("go")
    """
    job = cluster.start(script, runner=ANY_LAUNCHER, ranks=2)
    wait_until(lambda: job[0].stdout == b"working", job.logs)
    job.mark("next")
    wait_until(lambda: job[0].stdout == b"working\nother\n", job.logs)
    job.mark("go")
    job.expect(0)


def test_log_bars_keeps_every_line_and_each_ranks_last_redraw_before_a_kill(cluster):
    script = """
        import marks, os, signal, sys
        from tqdm import tqdm
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        marks.mark("up")
        marks.await_marks("up", 2)
        bar = tqdm(desc=f"bar {marks.RANK}", total=999, mininterval=0, miniters=1)
        for step in range(1, 301):
            bar.update()
            if step % 100 == 50:
                tqdm.write(f"loss {marks.RANK} {step}", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    settings = {"log_bars": "1h", "log_prefix": True}
    log = cluster.run(script, runner=ANY_LAUNCHER, ranks=2, settings=settings).expect(137)[0].log
    for rank in "01":
        redraws = re.findall(rf"\rbar {rank}:[^\r\n]* (\d+)/999", log)
        assert (redraws[-1], len(redraws) < 10) == ("300", True), redraws
        lines = re.findall(rf"(?m)^\[algo-1 rank {rank}\] .*loss {rank} (\d+)$", log)
        assert lines == ["50", "150", "250"]


def test_log_bars_shows_a_redraw_though_no_other_follows(cluster):
    script = "import marks\nprint('\\r1/9\\r2/9\\r3/9', end='')\nmarks.await_marks('go')"
    job = cluster.start(script, settings={"log_bars": 0.5})
    wait_until(lambda: job[0].stdout == b"\r1/9\r3/9", job.logs)
    job.mark("go")
    job.expect(0)


def test_our_own_output_is_short(cluster):
    log = cluster.run("pass", runner="torchrun", ranks=2).expect(0)[0].log
    banner, runner, shape, command, end, more = log.splitlines()
    assert banner.startswith("trainlaunch: Job test-job on algo-1 (ml.c5.xlarge)")
    assert runner == "  runner:  torchrun, because sagemaker_torch_distributed_enabled is on"
    assert shape == "  shape:   1 x 2 (hosts x ranks)"
    assert command.endswith("python train.py")
    assert end == "trainlaunch: The job succeeded."
    assert more == "  For more, run: trainlaunch report output.tar.gz"


@pytest.mark.parametrize("command", [ENTRYPOINT, STOCK], ids=["entrypoint", "stock"])
def test_secrets_reach_the_script_and_nothing_that_we_write(cluster, command):
    script = """
        import marks, os, sys
        marks.mark("got", [*sys.argv, os.environ["WANDB_API_KEY"]])
        sys.excepthook = lambda *_: None
        raise ValueError(f"refused {sys.argv} {os.environ['WANDB_API_KEY']}")
    """
    given = {
        "hf_token": "hf_hush1",
        "db_password": b'hush2 "x" \xc3\xbc',
        "mirror": "https://me:hush3@example.com/",
        "sagemaker_container_log_level": 10,
    }
    job = cluster.run(
        script, hyperparameters=given, env={"WANDB_API_KEY": "hush4"}, command=command
    )
    host = job.expect(1)[0]
    assert str(job.marks("got")).count("hush") == 4
    assert "SM_HP_HF_TOKEN=***" in host.log
    written = [path.read_text() for path in (host.base / "output").rglob("*") if path.is_file()]
    assert "hush" not in host.log + "".join(written)
