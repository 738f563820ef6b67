"""From what the hosts have reported to the verdict of a step, and of an attempt."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from trainlaunch.coordinator.messages import Done
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.hang import behind_secondary, where_late, with_cleanup
from trainlaunch.diagnose.verdict import Verdict, first_cause, judge_failure, judge_stop

_MOST_KILLED = 100


def judge_step(
    heard: Sequence[Cause], reports: Collection[Done], stop: str, *, failed_first: bool
) -> Verdict:
    """`failed_first`: the step was halted for a failure before any stop came."""
    fuller = {(c.host, c.rank): c for report in reports for c in report.causes}
    causes = [c if c.hung else fuller.get((c.host, c.rank), c) for c in heard]
    exits = [exit for report in reports for exit in report.exits]
    states = [state for report in reports for state in report.states]
    if stop and not failed_first:
        verdict = judge_stop(stop, causes, exits, wrote=any(report.wrote for report in reports))
        if any(exit.killed for exit in exits) and (late := where_late(states)):
            verdict = replace(verdict, aftermath=f"{verdict.aftermath}\n{late}")
    else:
        inferred = None
        if (first := first_cause(causes)) and first.is_secondary:
            inferred = behind_secondary(first, states)
        verdict = judge_failure([*causes, inferred] if inferred else causes, exits, stop)
        if cause := verdict.cause:
            cause = with_cleanup(cause, states, inferred=cause.hung or cause is inferred)
            verdict = replace(verdict, cause=cause)
    killed = [process for report in reports for process in report.killed]
    return replace(verdict, killed=tuple(killed[:_MOST_KILLED]))


def amended(launch: Verdict, later: Verdict, *, is_training: bool) -> Verdict:
    """A launch's verdict, after one of the steps that follow it."""
    # Once the training has succeeded on every rank, nothing takes that back.
    if later.cause and not launch.cause and not is_training:
        return later
    if later.killed or launch.cause:
        stop = launch.stop or (later.stop if is_training else "")
        return replace(launch, stop=stop, killed=launch.killed + later.killed)
    return launch


def with_setback(verdict: Verdict, setback: Cause | None) -> Verdict:
    """Tell what else went wrong after the failure. It may be why there was no restart."""
    if not (verdict.cause and setback) or setback.headline == verdict.cause.headline:
        return verdict
    return replace(verdict, aftermath=f"{verdict.aftermath} Then: {setback.headline}".strip())
