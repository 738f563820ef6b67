"""Which exception is the cause, which only follows from another rank's, and how it is worded."""

import textwrap
from dataclasses import replace

import pytest

from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import RankState, Recorded, Snapshot, aborted_state, rank_state
from trainlaunch.diagnose.failure import ExitEvidence, explain
from trainlaunch.diagnose.hang import behind_secondary
from trainlaunch.diagnose.tracebacks import Crash, Frame
from trainlaunch.diagnose.verdict import judge_failure
from trainlaunch.probe import raised
from trainlaunch.serial import load

LOST = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer"
C10D = "/site-packages/torch/distributed/distributed_c10d.py"
WATCHDOG = (
    "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    "  what():  [PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated "
    "with exception: [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, "
    "OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for 600011 milliseconds\n"
    "frame #4: <unknown function> + 0x94ac3\n"
)
EXIT = Crash("SystemExit", "1", (Frame("/code/train.py", 9),), "")
OVERRUN = (
    "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n"
    "  what():  [enforce fail at /gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes."
)


def ended(status=1, **remains):
    return explain(ExitEvidence("h", 0, "/code", status, **remains))


def cause_of(tmp_path, source):
    """Run a script here, and explain its exception as a supervisor would."""
    path = tmp_path / "train.py"
    path.write_text(textwrap.dedent(source).lstrip())
    with pytest.raises(Exception) as caught:  # noqa: PT011
        exec(compile(path.read_text(), str(path), "exec"), {"LOST": LOST, "step": raised.note_step})
    crash = load(Crash, raised.describe(caught.value))
    return explain(ExitEvidence("h", 0, str(tmp_path), 1, crash=crash))


def handling(error, clause, *lines):
    return f"try:\n    raise {error}\n{clause}:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("source", "headline", "line", "echo"),
    [
        (
            handling("OSError('gone')", "except OSError as e", "raise ValueError('bad') from e"),
            "ValueError: bad (caused by OSError: gone)",
            2,
            False,
        ),
        (
            handling("OSError('gone')", "except OSError", "raise ValueError('bad') from None"),
            "ValueError: bad",
            4,
            False,
        ),
        (
            handling("OSError('gone')", "except OSError", "1 / 0"),
            "ZeroDivisionError: division by zero (while handling OSError: gone)",
            4,
            False,
        ),
        (
            handling("OSError('gone')", "finally", "raise RuntimeError(LOST)"),
            "OSError: gone",
            2,
            False,
        ),
        (
            handling("OSError('gone')", "except OSError", "step(); raise RuntimeError(LOST)"),
            f"RuntimeError: {LOST} (while handling OSError: gone)",
            4,
            True,
        ),
        (
            handling("RuntimeError(LOST)", "except Exception as e", "raise ValueError('x') from e"),
            f"ValueError: x (caused by RuntimeError: {LOST})",
            4,
            True,
        ),
        (
            handling("RuntimeError(LOST)", "except Exception", "raise ValueError('x') from None"),
            "ValueError: x",
            4,
            True,
        ),
        ("e = OSError('loop')\ne.__cause__ = e\nraise e", "OSError: loop", 3, False),
        (
            "e = KeyError('root')\nfor n in range(100):\n e, e.__cause__ = OSError(n), e\nraise e",
            "OSError: 99 (caused by KeyError: 'root')",
            4,
            False,
        ),
    ],
    ids=[
        "from",
        "from None",
        "a bug in a handler",
        "clean-up that meets dead peers",
        "a victim that had trained on after another error",
        "a victim's wrapper",
        "a victim's wrapper that hides it",
        "a cycle",
        "a long chain",
    ],
)
def test_chains(tmp_path, source, headline, line, echo):
    cause = cause_of(tmp_path, source)
    assert (cause.headline, cause.is_secondary) == (headline, echo)
    assert cause.place == f"train.py:{line} in <module>"


@pytest.mark.parametrize(
    ("module", "kind", "message", "file", "echo"),
    [
        ("builtins", "TimeoutError", "reading s3://nccl-bench timed out", "/code/a.py", False),
        ("builtins", "RuntimeError", "gloo: connection reset by peer", "/code/a.py", False),
        ("builtins", "ValueError", LOST, "/code/a.py", False),
        ("builtins", "RuntimeError", f"the peer said {LOST}", "/code/a.py", False),
        ("builtins", "ConnectionResetError", "Connection reset by peer", C10D, False),
        ("builtins", "RuntimeError", "Invalid function argument", C10D, False),
        ("mine", "DistError", "timed out", "/code/a.py", False),
        ("builtins", "RuntimeError", LOST, "/code/a.py", True),
        ("builtins", "RuntimeError", "Ranks 1 failed to pass monitoredBarrier", C10D, True),
        ("torch.distributed", "DistStoreError", "wait timeout after 5000ms", "/code/a.py", True),
        ("torch.distributed", "DistBackendError", "NCCL error: invalid usage", C10D, False),
    ],
)
def test_an_echo_is_known_by_its_type_and_origin(module, kind, message, file, echo):
    assert (
        ended(crash=Crash(kind, message, (Frame(file, 1),), "", module=module)).is_secondary == echo
    )


def test_a_traceback_that_the_script_logged_and_went_on_from_is_not_its_end():
    logged = f'Traceback (most recent call last):\n  File "t.py", line 1\nRuntimeError: {LOST}\n'
    assert ended(stderr=logged, exit_call=EXIT).is_secondary
    cause = ended(stderr=f"{logged}no data\n", exit_call=EXIT)
    assert (cause.headline.endswith("Its last line: no data"), cause.is_secondary) == (True, False)


@pytest.mark.parametrize("status", [3, -6])
def test_earlier_output_makes_no_echo(status):
    assert not ended(status, stderr=f"{LOST}\nretrying\nthe data is corrupt\n").is_secondary


@pytest.mark.parametrize(
    ("stderr", "stdout", "said"),
    [
        ("no data\n", "step 9\n", "Its last line: no data"),
        ("x.py:3: UserWarning: slow\n  warnings.warn(\n", "no data\n", "Its last line: no data"),
        ("no data\n[rank0]:[W1226 10:00:00 Proc.cpp:1] Warning: x\n", "", "Its last line: no data"),
        ("the loss is NaN\n", "epoch 3: val error 0.12\n", "Its last line: the loss is NaN"),
        ("╭─ Error ─╮\n│ Missing 'lr' │\n╰───╯\n", "", "Its last line: Missing 'lr'"),
        ("", "no data\n[Gloo] Rank 0 is connected to 1 peer ranks.\n", "Its last line: no data"),
        ("loading\n", "ERROR: no data\n", "Its last line: ERROR: no data"),
        (
            "ERROR: no data.\nCleaning up\n",
            "",
            "It said: ERROR: no data. Its last line: Cleaning up",
        ),
        (
            "Usage: t\nTry 't --help' for help.\n\nError: No such option\n",
            "",
            "Its last line: Error: No such option",
        ),
        (
            "In 'config': Could not find 'db/x'\n\nAvailable options in 'db':\n\tmysql\n"
            "Config search path:\n\tprovider=hydra\n\n"
            "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
            "",
            "It said: In 'config': Could not find 'db/x'",
        ),
        (
            "bad input '='\nSee https://hydra.cc/docs for details\n",
            "",
            "Its last line: bad input '='",
        ),
    ],
)
def test_the_telling_line(stderr, stdout, said):
    assert ended(stderr=stderr, stdout=stdout).headline == f"The script exited with code 1. {said}"


def test_an_exit_for_a_lost_peer_is_secondary():
    lost = Crash("RuntimeError", LOST, (Frame(C10D, 1),), "", handler=Frame("/code/train.py", 9))
    assert ended(exit_call=replace(EXIT, origin=lost)).is_secondary
    assert not ended(exit_call=EXIT).is_secondary


@pytest.mark.parametrize(
    ("changes", "is_ending", "is_blamed"),
    [
        ({}, True, True),
        ({"survived": True}, False, False),
        ({"kind": "SystemExit", "message": "0"}, True, False),
        ({"frames": (Frame("/site-packages/lazy.py", 3),)}, True, False),
    ],
    ids=["an error", "steps since", "a clean exit", "a library's own"],
)
def test_an_exception_that_is_being_handled(changes, is_ending, is_blamed):
    error = Crash("OSError", "gone", (Frame("/code/train.py", 3),), "")
    snapshot = Snapshot(handling=replace(error, **changes))
    assert (snapshot.is_handling, bool(snapshot.unwinding)) == (is_ending, is_blamed)


@pytest.mark.parametrize(
    ("message", "children", "said"),
    [
        ("(pid 7) is killed by signal: Killed. ", {}, "was killed by SIGKILL"),
        ("(pid(s) 7, 8) exited unexpectedly", {7: -11}, "was killed by SIGSEGV"),
        ("(pid(s) 7) exited unexpectedly", {}, "ended unexpectedly"),
        (
            "(pid 7) exited unexpectedly with exit code 3. Details are lost",
            {},
            "exited with code 3",
        ),
    ],
)
def test_a_dead_worker_is_not_placed_where_its_parent_stood(message, children, said):
    frames = Frame("/code/train.py", 9), Frame("/site-packages/torch/utils/data/dataloader.py", 1)
    crash = Crash("RuntimeError", f"DataLoader worker {message}", frames, "")
    cause = ended(crash=crash, children=children)
    assert (cause.headline, cause.place) == (f"A data-loader worker (pid 7) {said}", "")


@pytest.mark.parametrize("counted", [True, False, None])
def test_memory_is_suggested_only_when_the_kernel_has_counted_a_kill(counted):
    cause = ended(-9, oom_killed=counted)
    assert ("memory" in cause.headline + cause.advice) == bool(counted)
    assert ("killed from outside" in cause.advice) != bool(counted)


def test_a_long_message_loses_its_general_sentences_first():
    advice = "You can try many things, and here is one of them. " * 9
    message = f"It failed. {advice}\nMissing: 'fc.bias'\n {advice}Shard 17 is short."
    headline = Cause(message, "h").cleaned(str).headline
    assert headline.startswith(f"It failed. {advice}\nMissing: 'fc.bias'")
    assert headline.endswith("Shard 17 is short.")
    assert len(headline) <= 600


@pytest.mark.parametrize(
    ("first", "wins"),
    [
        ({"hung": True}, False),
        ({"gave_up": True}, True),
        ({"is_secondary": True}, False),
        ({}, True),
    ],
)
def test_an_unwinding_exception_beats_only_what_it_can_have_caused(first, wins):
    causes = [Cause("first", "h", 0, **first), Cause("late", "h", 1, unwinding=True)]
    verdict = judge_failure(causes, [])
    assert verdict.cause.headline == ("first" if wins else "late")
    assert ("Rank 1 had also raised late" in verdict.aftermath) == wins


@pytest.mark.parametrize("cut_short", [False, True])
def test_exit_code_0_takes_an_exception_back_unless_others_were_ended_for_it(cut_short):
    exits = [RankExit(0, "h", 0), RankExit(1, "h", 0, terminated=cut_short)]
    assert judge_failure([Cause("KeyError", "h", 0)], exits).exit_code == int(cut_short)


def state(rank, size=None):
    calls = [Recorded("gloo", "0", 2, "all_reduce", ((size,),), dtype="Float", pending=True)]
    snapshot = Snapshot((Frame("/code/train.py", 10 + rank),), tuple(calls * bool(size)))
    return rank_state(RankState(rank, "h"), snapshot, None, "/code", str)


def test_a_rank_that_nccls_watchdog_aborted_counts_as_waiting():
    echo = ended(-6, stderr=WATCHDOG)
    assert echo.headline.startswith("The script was killed by SIGABRT. [PG ID 0")
    cause = behind_secondary(
        echo, [aborted_state(replace(state(0), state="failed"), WATCHDOG), state(1)]
    )
    assert cause.headline == (
        "torch's own timeout ran out: rank 1 did not arrive, and rank 0 waits in allreduce at "
        "train.py:10."
    )


@pytest.mark.parametrize(("sizes", "odd"), [((400,), 1), ((400, 4), 1), ((400, 400), 0)])
def test_a_rank_that_gloo_aborted_had_the_smaller_tensors(sizes, odd):
    others = [state(rank, size) for rank, size in enumerate(sizes, start=1)]
    cause = behind_secondary(ended(-6, stderr=OVERRUN), [aborted_state(state(0), OVERRUN), *others])
    assert cause.headline.startswith("Ranks disagree on collective #2")
    assert cause.rank == odd
