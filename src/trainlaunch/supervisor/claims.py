"""Tells the coordinator which places in a process group this host's ranks have claimed."""

import asyncio
from collections.abc import Sequence

from trainlaunch.coordinator.messages import Registrations
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.supervisor.reporter import Reporter

# Ranks start together, so their claims are collected for this long.
_BATCH = 0.1


class RegistrationsReport:
    def __init__(self, trees: Sequence[ProcessTree], reporter: Reporter) -> None:
        self.may_have_changed = asyncio.Event()
        self._trees = trees
        self._reporter = reporter
        self._posted: tuple[Registration, ...] = ()

    async def keep_current(self) -> None:
        while await self.may_have_changed.wait():
            await asyncio.sleep(_BATCH)
            self.may_have_changed.clear()
            self.post()

    def post(self) -> None:
        claims = tuple(claim for tree in self._trees for claim in tree.claims)
        if claims != self._posted:
            self._posted = claims
            self._reporter.post(Registrations(self._reporter.step, claims))
