"""What the output says of a child, where no probe has spoken for it."""

from dataclasses import replace

import pytest

from trainlaunch.diagnose import chains
from trainlaunch.diagnose.failure import ExitEvidence, explain
from trainlaunch.diagnose.tracebacks import last_traceback


def traceback(file, error, prefix=""):
    lines = ["Traceback (most recent call last):", f'  File "/code/{file}", line 3, in f', error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def cause(stderr, status=1, **evidence):
    return explain(ExitEvidence("algo-1", 0, "/code", status, stderr=stderr, **evidence))


HELPER = traceback("prep.py", "KeyError: 'optional'")
CALL = traceback("main.py", "CalledProcessError: Command 'fit' returned non-zero exit status 1.")


def test_torchs_prefix_gives_the_rank_behind_torchruns_summary():
    summary = traceback("torchrun", "torch.distributed.elastic.ChildFailedError: ")
    found = cause(traceback("fit.py", "ValueError: bad", "[rank5]: ") + summary)
    assert (found.headline, found.rank, found.place) == ("ValueError: bad", 5, "fit.py:3 in f")


def test_a_childs_traceback_explains_the_error_that_follows_it():
    assert cause(HELPER + CALL, crash=last_traceback(CALL)).headline == "KeyError: 'optional'"


def test_one_that_the_script_survived_does_not():
    found = cause(HELPER + CALL, crash=last_traceback(CALL), survived=(HELPER,))
    assert found.headline.startswith("CalledProcessError")


def test_nor_is_it_quoted_as_multiprocessing_prints_it():
    printed = HELPER.replace("\n", '\n  File "process.py", line 314, in _bootstrap\n', 1)
    found = cause(f"{printed}accuracy too low\n", survived=(HELPER,), left_by_exit=True)
    assert found.headline == "The script exited with code 1. Its last line: accuracy too low"


@pytest.mark.parametrize("has_raised", [True, False])
def test_memory_is_suggested_only_for_a_sigkill_that_nothing_explains(has_raised):
    crash = last_traceback(HELPER) if has_raised else None
    assert ("memory" in cause("", -9, crash=crash, oom_killed=False).advice) != has_raised


@pytest.mark.parametrize("swallowed", [True, False])
def test_an_exception_is_about_a_child_only_if_that_failure_was_not_dealt_with(swallowed):
    call = replace(last_traceback(CALL), swallowed=swallowed)
    later = replace(last_traceback(HELPER), origin=call)
    assert chains.about_a_child(later) == (None if swallowed else call)
