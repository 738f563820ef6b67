"""`trainlaunch doctor` says what in this image or machine would break a job, and how to mend it."""

import argparse
import os
from collections import Counter

from trainlaunch.doctor import examine
from trainlaunch.doctor.system import Diagnostic
from trainlaunch.job.secrets import Redactor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if it finds an error. Warnings do not count."
    parser.add_argument(
        "--collectives", action="store_true", help="also run the preflight on this machine"
    )


def main(options: argparse.Namespace) -> int:
    redact = Redactor()
    redact.learn(os.environ)
    levels: Counter[str] = Counter()
    for topic, finding in examine(os.environ, preflight=options.collectives):
        print(redact(_text(topic, finding)), flush=True)
        levels[finding.level] += 1
    print(f"{levels['error']} error(s), {levels['warning']} warning(s)")
    return 1 if levels["error"] else 0


def _text(topic: str, finding: Diagnostic) -> str:
    lead = f"{finding.level:<9}{topic:<9}"
    lines = (*finding.what.splitlines(), *finding.remedy.splitlines())
    return lead + f"\n{' ' * len(lead)}".join(lines)
