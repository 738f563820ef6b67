"""The supervisor's side of an engine that is started before its launch."""

from pathlib import Path

from trainlaunch.job.job import Job
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.process.scratch import require_scratch
from trainlaunch.runners.plan import Plan
from trainlaunch.runners.torchrun import TORCHRUN
from trainlaunch.warm.standby import Standby


class EarlyEngine:
    """torchrun, if a plan has it and does not fork it from the template."""

    def __init__(self, job: Job, keepers: Keepers, scratch: Path) -> None:
        self._job = job
        self._keepers = keepers
        self._scratch = scratch
        self._standby: Standby | None = None
        self._command: object = None

    async def start(self, plan: Plan, *, is_spare: bool = False) -> None:
        env = plan.engine_environment(self._job.environ)
        if self._standby and self._standby.is_alive and self._command == (plan.engine, env):
            return
        await self.end()
        if plan.engine[: len(TORCHRUN)] == TORCHRUN and not plan.warm:
            folder = require_scratch(self._scratch, plan.runner)
            self._standby, self._command = Standby(self._keepers), (plan.engine, env)
            await self._standby.start("torchrun", plan.engine, env, folder, {"is_spare": is_spare})

    async def run(self, plan: Plan) -> Process | None:
        await self.start(plan)
        standby, self._standby = self._standby, None
        if not standby:
            return None
        standby.claim()
        return standby.go({})

    async def end(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            await standby.end()
