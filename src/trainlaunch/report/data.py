"""The status and the report as JSON, for programs. docs/report.md describes the keys."""

import json

from trainlaunch.report.overview import Overview
from trainlaunch.serial import dump


def status_json(overview: Overview) -> str:
    return json.dumps(dump(_status(overview)))


def report_json(overview: Overview) -> str:
    attempts = [
        {"name": it.label, "seconds": it.seconds, "verdict": it.verdict} for it in overview.attempts
    ]
    more = {"training": overview.leader.training, "attempts": attempts}
    return json.dumps(dump({**_status(overview), **more, "records": list(overview.records)}))


def _status(overview: Overview) -> dict[str, object]:
    training, stall = overview.training, overview.stall
    return {
        "state": overview.state,
        "job": overview.job,
        "hosts": overview.hosts,
        "started": overview.started,
        "updated": overview.updated,
        "message": overview.summary,
        "exit_code": overview.verdict.exit_code if overview.verdict else None,
        "verdict": overview.verdict,
        "attempt": overview.attempt,
        "step": overview.step,
        "step_seconds": training.pace if training else None,
        "stalled_since": overview.stalled_since if stall else None,
        "ranks": overview.ranks,
        "findings": overview.leader.findings,
        "stragglers": training.stragglers if training else (),
        "lines": training.lines if training else (),
        "warnings": overview.warnings,
    }
