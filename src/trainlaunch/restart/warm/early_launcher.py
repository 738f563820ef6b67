"""The supervisor's side of a launcher that is started before its launch."""

from pathlib import Path

from trainlaunch.job.job import Job
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.process.scratch import require_scratch
from trainlaunch.restart.warm.link import ATTEMPT_VARIABLE
from trainlaunch.restart.warm.standby import Standby
from trainlaunch.runners.plan import Plan
from trainlaunch.startup import TORCHRUN

_AT_RENDEZVOUS = object()


class EarlyLauncher:
    """torchrun, if a plan has it and does not fork it from the fork server."""

    def __init__(self, job: Job, keepers: Keepers, scratch: Path) -> None:
        self._job = job
        self._keepers = keepers
        self._scratch = scratch
        self._standby: Standby | None = None
        self._command: object = None

    def adopt(self, standby: Standby) -> None:
        """The user's own torchrun, which has done its rendezvous and waits to start the ranks."""
        self._standby, self._command = standby, _AT_RENDEZVOUS

    async def start(self, plan: Plan, *, is_spare: bool = False) -> None:
        env = plan.launcher_environment(self._job.environ)
        fits = self._command == (plan.launcher, env) or (
            plan.rejoin and self._command is _AT_RENDEZVOUS
        )
        if self._standby and self._standby.is_alive and fits:
            return
        await self.end()
        order = {"is_spare": is_spare, "rejoin": plan.rejoin}
        if plan.rejoin:
            await self._new(plan, env).start_dropin(plan.launcher, env, plan.cwd, order)
        elif plan.launcher[: len(TORCHRUN)] == TORCHRUN and not plan.warm:
            folder = require_scratch(self._scratch, plan.runner)
            standby = self._new(plan, env)
            await standby.start(
                "restart.warm.torchrun", plan.launcher, env, folder, order, is_launcher=True
            )

    async def run(self, plan: Plan, attempt: int) -> Process | None:
        await self.start(plan)
        standby, self._standby = self._standby, None
        if not standby:
            return None
        standby.claim()
        return standby.go({ATTEMPT_VARIABLE: str(attempt)})

    async def end(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            await standby.end()

    def _new(self, plan: Plan, env: dict[str, str]) -> Standby:
        self._standby, self._command = Standby(self._keepers), (plan.launcher, env)
        return self._standby
