"""Words the verdict of a launch that is not the training: the preflight, or precompilation."""

from dataclasses import replace

from trainlaunch.diagnose.verdict import Verdict, as_unfinished


def in_stage(verdict: Verdict, stage: str) -> Verdict:
    if verdict.completed:
        return verdict
    cause = verdict.cause
    if cause is None:
        # However cleanly its ranks ended, nothing was trained.
        aftermath = f"That was during the {stage}. Training had not begun."
        return as_unfinished(replace(verdict, aftermath=aftermath))
    if found := cause.finding:
        cause = replace(cause, host=found.host, rank=found.rank, advice=found.advice, finding=None)
    headline = f"The {stage} failed. {cause.headline}"
    return replace(verdict, cause=replace(cause, headline=headline))
