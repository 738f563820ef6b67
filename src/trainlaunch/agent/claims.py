"""Tells the coordinator which places in a process group this host's ranks have claimed."""

import asyncio
from collections.abc import Sequence

from trainlaunch.agent.reporter import Reporter
from trainlaunch.coordinator.messages import Claims
from trainlaunch.diagnose.evidence import Claim
from trainlaunch.monitor.family import Family

# Ranks start together, so their claims are collected for this long.
_BATCH = 0.1


class ClaimsReport:
    def __init__(self, families: Sequence[Family], reporter: Reporter) -> None:
        self.may_have_changed = asyncio.Event()
        self._families = families
        self._reporter = reporter
        self._posted: tuple[Claim, ...] = ()

    async def keep_current(self) -> None:
        while await self.may_have_changed.wait():
            await asyncio.sleep(_BATCH)
            self.may_have_changed.clear()
            self.post()

    def post(self) -> None:
        claims = tuple(claim for family in self._families for claim in family.claims)
        if claims != self._posted:
            self._posted = claims
            self._reporter.post(Claims(self._reporter.step, claims))
