"""From what the hosts have reported to the verdict of a step, and of an attempt."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from trainlaunch.coordinator.messages import Done
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.hang import OUTSIDE_TORCH, behind_secondary, where_late, with_cleanup
from trainlaunch.diagnose.verdict import Verdict, first_cause, judge_failure, judge_stop

_MOST_KILLED = 100


def judge_step(
    heard: Sequence[Cause], reports: Collection[Done], stop: str, *, failed_first: bool
) -> Verdict:
    """`failed_first`: the step was halted for a failure before any stop came."""
    fuller = {(c.host, c.rank): c for report in reports for c in report.causes}
    causes = [_fuller(cause, fuller.get((cause.host, cause.rank), cause)) for cause in heard]
    exits = [exit for report in reports for exit in report.exits]
    states = [state for report in reports for state in report.states]
    if stop and not failed_first:
        verdict = judge_stop(stop, causes, exits, wrote=any(report.wrote for report in reports))
        if any(exit.killed for exit in exits) and (late := where_late(states)):
            verdict = replace(verdict, aftermath=f"{verdict.aftermath}\n{late}")
    else:
        inferred = None
        if (first := first_cause(causes)) and first.is_secondary:
            inferred = behind_secondary(first, _with_unrecorded_waits(states, exits))
        verdict = judge_failure([*causes, inferred] if inferred else causes, exits, stop)
        if cause := verdict.cause:
            cause = with_cleanup(cause, states, inferred=cause.hung or cause is inferred)
            verdict = replace(verdict, cause=cause)
    killed = [process for report in reports for process in report.killed]
    ranges = [report.step_range for report in reports if report.step_range]
    step_range = reduce(or_, ranges) if ranges else None
    return replace(verdict, killed=tuple(killed[:_MOST_KILLED]), step_range=step_range)


def _fuller(heard: Cause, final: Cause) -> Cause:
    return heard if heard.hung or (heard.broken and not final.broken) else final


def _with_unrecorded_waits(
    states: Sequence[RankState], exits: Sequence[RankExit]
) -> list[RankState]:
    """Neuron times out where a result is needed, far from torch.distributed and its recorder.

    Such a rank was waiting all the same, and so is any that stands on the same line.
    """
    timed_out = {exit.rank for exit in exits if exit.timed_out}
    free = [state for state in states if not (state.awaited or state.inside)]
    places = {state.place for state in free if state.rank in timed_out} - {""}
    waiting = {state.rank for state in free if state.rank in timed_out or state.place in places}
    if len(waiting) == len(free):  # None is absent, so these must not seem to be.
        return [state for state in states if state.rank not in waiting]
    return [replace(s, inside=OUTSIDE_TORCH) if s.rank in waiting else s for s in states]


def amended(launch: Verdict, later: Verdict, *, is_training: bool) -> Verdict:
    """A launch's verdict, after one of the steps that follow it."""
    # Once the training has succeeded on every rank, nothing takes that back.
    if later.cause and not launch.cause and not is_training:
        return later
    if later.killed or launch.cause:
        stop = launch.stop or (later.stop if is_training else "")
        return replace(launch, stop=stop, killed=launch.killed + later.killed)
    return launch


def not_restarted(launch: Verdict, obstacle: Cause) -> Verdict:
    """A failed launch's verdict, when the hosts could not then share their checkpoints."""
    lead = "The job did not restart, as the hosts could not share their checkpoints."
    why = f"{lead} {obstacle.headline} {obstacle.advice}"
    return replace(launch, aftermath=f"{launch.aftermath}\n{why}".strip())


def with_setback(verdict: Verdict, setback: Cause | None) -> Verdict:
    """Tell what else went wrong after the failure. It may be why there was no restart."""
    if not (verdict.cause and setback) or setback.headline == verdict.cause.headline:
        return verdict
    return replace(verdict, aftermath=f"{verdict.aftermath} Then: {setback.headline}".strip())
