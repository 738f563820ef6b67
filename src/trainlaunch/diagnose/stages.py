"""Words the verdict of a launch that is not the training: the preflight, or precompilation."""

import re
from dataclasses import replace

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import TERMINATED, Verdict

# As `rank.preflight.order.Finding` writes it.
_FINDING = re.compile(r"(Finding|Breakdown): (?:rank (\d+) )?on (\S+): (.*)\n(.*)")
_PROGRAMS = {"trial run": "The script", "compilation": "neuron_parallel_compile"}


def in_stage(verdict: Verdict, stage: str) -> Verdict:
    if stage == "train" or verdict.completed:
        return verdict
    if verdict.cause is None:
        # However cleanly its ranks ended, nothing was trained.
        aftermath = f"That was during the {stage}. Training had not begun."
        return Verdict(verdict.exit_code or TERMINATED, None, verdict.stop, aftermath)
    cause, aftermath = verdict.cause, verdict.aftermath
    if finding := _FINDING.fullmatch(cause.headline):
        cause, aftermath = _found(cause, finding), ""
    headline = re.sub("^The script", _PROGRAMS.get(stage, "Its program"), cause.headline)
    if not headline.startswith(f"The {stage} "):
        headline = f"The {stage} failed. {headline}"
    return replace(verdict, cause=replace(cause, headline=headline), aftermath=aftermath)


def _found(cause: Cause, finding: re.Match[str]) -> Cause:
    kind, rank, host, what, advice = finding.groups()
    # Our own traceback says only where the finding was raised.
    output = re.search(r"(?ms)^Last std.*", cause.detail)
    return replace(
        cause,
        headline=what,
        host=host,
        rank=int(rank) if rank else None,
        place="",
        advice=advice,
        detail=output[0] if output and kind == "Breakdown" else "",
    )
