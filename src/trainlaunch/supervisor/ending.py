"""The words for a job's end: the last lines of the log, which `tail` shows, and the last event."""

import os
import re
import shlex
from collections.abc import Sequence

from trainlaunch.diagnose.verdict import SUCCEEDED, Verdict, one_line, summary
from trainlaunch.diagnose.wording import times
from trainlaunch.job.job import Job
from trainlaunch.job.paths import PLATFORM_BASE
from trainlaunch.metrics.wording import starvation_line, straggler_line
from trainlaunch.record.format import Record, Training

_MOST_RESTARTS = 3


def account(verdict: Verdict, attempt: str, failed: Sequence[Verdict], found: Sequence[str]) -> str:
    """Say how the job ended. `failed` has the attempts that were restarted."""
    restarts = [f"Attempt {n}: {one_line(it.cause)}" for n, it in enumerate(failed, 1) if it.cause]
    after = "most lately after" if len(restarts) > _MOST_RESTARTS else "after"
    return (
        (summary(verdict, attempt) or SUCCEEDED)
        + _listed(
            f"The job was restarted {times(len(restarts))}, {after}", restarts[-_MOST_RESTARTS:]
        )
        + _listed("Found while it ran", found)
    )


def brief_findings(record: Record) -> list[str]:
    """Give the worst straggler, and the first sentence of the latest finding of each kind."""
    training, lines = record.training or Training(), []
    if training.stragglers:
        lines.append(straggler_line(max(training.stragglers, key=lambda it: it.slowdown)))
    if training.starvation:
        lines.append(starvation_line(training.starvation))
    lines += {finding.kind: finding.message for finding in record.findings}.values()
    return [re.split(r"(?<=\.) (?=[A-Z])", line)[0] for line in lines]


def last_line(verdict: Verdict, job: Job) -> str:
    if job.placement.local_run or job.placement.compose_run:
        return ""  # `trainlaunch run` ends the log itself, and knows where the records are.
    paths = job.paths
    how = f"The job failed with exit code {verdict.exit_code}. " if verdict.cause else ""
    # SageMaker's folder goes with the container, and only its archive is left.
    source = "output.tar.gz" if paths.base == PLATFORM_BASE else os.path.realpath(paths.kept)
    return f"\n  {how}For more, run: trainlaunch report {shlex.quote(source)}"


def _listed(heading: str, lines: Sequence[str]) -> str:
    return f"\n  {heading}:" * bool(lines) + "".join(f"\n    {line}" for line in lines)
