"""What the parts of a running supervisor share."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.coordinator.neighbours import Neighbours
from trainlaunch.cluster.team import Team
from trainlaunch.diagnose.cause import Cause
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.process.keepers import Keepers
from trainlaunch.monitor.probes import Probes
from trainlaunch.warm.template import Template


@dataclass(frozen=True)
class Context:
    job: Job
    redact: Redactor
    team: Team
    neighbours: Neighbours
    keepers: Keepers
    probes: Probes
    template: Template
    # A private folder, removed when the job ends.
    scratch: Path
    # Set by a second Ctrl-C: wait for nothing any longer.
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    # Clears away what a launch leaves behind: before the next one, and at the job's end.
    leftovers: ExitStack = field(default_factory=ExitStack)

    def report(self, cause: Cause) -> None:
        self.team.trouble(cause)
        self.neighbours.share(cause.cleaned(self.redact))
