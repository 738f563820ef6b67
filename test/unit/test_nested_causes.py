"""What the output says of a child, where no probe has spoken for it."""

from dataclasses import replace

import pytest

from trainlaunch.diagnose import exceptions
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
    found = cause(HELPER + CALL, crash=last_traceback(CALL), last_words=("", CALL))
    assert found.headline.startswith("CalledProcessError")


@pytest.mark.parametrize("survived", [True, False])
def test_an_exception_is_about_a_child_only_if_that_failure_was_not_dealt_with(survived):
    call = replace(last_traceback(CALL), survived=survived)
    later = replace(last_traceback(HELPER), origin=call)
    assert exceptions.about_a_child(later) == (None if survived else call)
