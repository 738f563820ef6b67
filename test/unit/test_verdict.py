import pytest

from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.failure import ExitEvidence, explain
from trainlaunch.diagnose.native import complaint_in
from trainlaunch.diagnose.verdict import judge_failure, judge_stop
from trainlaunch.diagnose.wording import name_ranks


def exits(*codes, **flags):
    return [RankExit(rank, "h", code, terminated=True, **flags) for rank, code in enumerate(codes)]


def cause(rank, code=1, **flags):
    return Cause(f"cause {rank}", "h", rank, exit_code=code, **flags)


@pytest.mark.parametrize(
    ("ended", "causes", "code"),
    [
        (exits(0, 0), [], 0),
        (exits(0, 143), [], 0),
        (exits(0, 143), [cause(1, is_secondary=True)], 0),
        (exits(143, 143), [], 143),
        ([], [], 143),
        (exits(0) + exits(137, killed=True), [], 137),
        (exits(0, 9), [cause(1, 9)], 9),
        ([*exits(143), RankExit(1, "h", 0)], [], 143),
    ],
    ids=[
        "saved",
        "one-saved",
        "secondary",
        "unsaved",
        "not-started",
        "late",
        "failed",
        "finished-earlier",
    ],
)
def test_the_rule_after_a_stop(ended, causes, code):
    verdict = judge_stop("SIGTERM on h", causes, ended)
    assert (verdict.exit_code, verdict.stop) == (code, "SIGTERM on h")


def test_a_true_cause_beats_an_earlier_echo():
    verdict = judge_failure(
        [cause(0, is_secondary=True), cause(3, 42), cause(2)], exits(1, 1, is_secondary=True)
    )
    assert (verdict.cause.rank, verdict.exit_code) == (3, 42)
    assert verdict.aftermath == "2 other ranks failed afterwards because they lost rank 3."


def test_ranks_that_timed_out_have_lost_nobody():
    ended = [RankExit(n, "h", 1, is_secondary=True, timed_out=n < 3) for n in (1, 2, 3)]
    assert judge_failure([cause(0)], ended).aftermath == (
        "Ranks 1-2 timed out waiting for rank 0. "
        "1 other rank failed afterwards because it lost rank 0."
    )


@pytest.mark.parametrize(
    ("text", "secondary"),
    [
        ("RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer", True),
        ("DistBackendError: NCCL error: remote process exited or there was a network error", True),
        ("DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.", True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("ValueError: NCCL needs a GPU", False),
    ],
)
def test_secondary_failures(text, secondary):
    assert bool(complaint_in(text)) == secondary


def test_rank_names_stay_short():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([4, 0, 1, 2]) == "ranks 0-2, 4"
    assert name_ranks(range(0, 1000, 2), most=2) == "ranks 0, 2 and 498 more"


@pytest.mark.parametrize(
    ("status", "stderr", "secondary", "retry"),
    [
        (1, "GPU Memory Usage: 71%\nRuntimeError: transient", False, True),
        (2, "usage: train.py [-h]\ntrain.py: error: unrecognized arguments", False, False),
        (42, "backend=nccl timeout=1800", False, True),
        (-11, "NCCL WARN connection closed by remote peer", False, True),
        (-6, "[ProcessGroupNCCL.cpp] Watchdog caught collective operation timeout", True, True),
    ],
)
def test_ordinary_log_text_misleads_nothing(status, stderr, secondary, retry):
    found = explain(ExitEvidence("h", 0, "/code", status, stderr=stderr))
    assert (found.is_secondary, found.retry) == (secondary, retry)
