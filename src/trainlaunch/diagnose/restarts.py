"""Judges a job's failed attempts together: whether another is in vain, and which cause leads."""

import re
from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.diagnose.cause import Cause, StepRange
from trainlaunch.diagnose.verdict import Verdict, one_line

IN_A_ROW = 3
_IN_VAIN = (
    f"The job was not restarted again, as {IN_A_ROW} attempts in a row failed alike and got no "
    "further."
)
# A script that runs for this many seconds with no step may train in a way that we do not count.
_LONG_RUN = 600.0
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


def given_up(failures: Sequence[Verdict]) -> Verdict | None:
    """Give the job's final verdict if the last three attempts failed alike and got no further."""
    latest = failures[-IN_A_ROW:]
    causes = [verdict.cause for verdict in latest if verdict.cause]
    ranges = [verdict.step_range for verdict in latest if verdict.step_range]
    if min(len(causes), len(ranges)) < IN_A_ROW or len(set(map(_kind, causes))) > 1:
        return None
    has_trained = any(verdict.step_range and verdict.step_range.steps for verdict in failures)
    is_identical = len({cause.headline for cause in causes}) == 1
    if not has_trained:
        is_long = not causes[-1].hung and any(it.seconds > _LONG_RUN for it in ranges)
        is_stuck = is_identical and not is_long
    else:
        is_stuck = _is_stuck(*ranges, is_identical=is_identical)
    last = latest[-1]
    return replace(last, aftermath=f"{last.aftermath} {_IN_VAIN}".strip()) if is_stuck else None


def _kind(cause: Cause) -> tuple[str, str]:
    """Drop a cause's rank and numbers, as process ids, ports and sizes differ between attempts."""
    return _NUMBER.sub("", cause.brief), cause.place


def _is_stuck(first: StepRange, *later: StepRange, is_identical: bool) -> bool:
    stepped = [attempt for attempt in later if attempt.steps]
    starts = {attempt.first_step for attempt in stepped}
    if len(starts) > 1 or any(attempt.end > first.end for attempt in stepped):
        return False
    checksums = {attempt.checksum for attempt in later}
    if all(starts) or (all(checksums) and len(checksums) == 1):
        return True
    # An optimizer that begins empty, or has no number, does not show that nothing was gained: the
    # script may restore the weights alone. So the attempts must be the same in all that we see.
    is_repeated = is_identical and len({attempt.steps for attempt in later}) == 1
    return is_repeated and not any(attempt.has_written for attempt in later)


def with_leading_cause(
    failures: Sequence[Verdict], *, has_args: bool = False
) -> tuple[int, Verdict]:
    """Give the number of the attempt whose cause leads the message, and the job's verdict.

    The last attempt leads, unless it failed before its first step, and in another way than the
    last attempt that trained. `has_args` says whether the restarts were given `restart_args`.
    """
    *earlier, last = failures
    trained = [n for n, it in enumerate(earlier, 1) if it.step_range and it.step_range.steps]
    cause = last.cause
    is_scripts = cause and cause.rank is not None and not cause.broken
    if not (cause and is_scripts and trained and last.step_range and not last.step_range.steps):
        return len(failures), last
    number, leading = trained[-1], earlier[trained[-1] - 1]
    if not leading.cause or _kind(leading.cause) == _kind(cause):
        return len(failures), last
    who = f"attempt {number + 1} failed before its"
    if len(failures) > number + 1:
        who = f"attempts {number + 1} to {len(failures)} failed before their"
    sequel = f"Then {who} first step: {one_line(cause)}."
    if has_args:
        sequel += " Check restart_args."
    if cause.retry:
        sequel += " The last checkpoint may be unfinished, or none had been saved yet."
    detail = f"{leading.cause.detail}\n\nIn attempt {len(failures)}:\n{cause.detail}".strip()
    return number, replace(
        last,
        exit_code=leading.exit_code,
        cause=replace(leading.cause, detail=detail),
        aftermath="\n".join(filter(None, (sequel, last.aftermath))),
    )
