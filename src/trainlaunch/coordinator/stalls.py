"""The leader's part in finding a hang: when every host has stalled, it asks all for evidence."""

from collections.abc import Callable, Collection
from dataclasses import replace

from trainlaunch.coordinator.messages import Evidence, Inquiry, Message, Notice
from trainlaunch.diagnose.activity import Stall
from trainlaunch.diagnose.cause import Cause, clip
from trainlaunch.diagnose.hang import explain_hang, with_cleanup
from trainlaunch.diagnose.reason import reason
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.settings import Settings

_NOTICE_SIZE = 32_000


class Stalls:
    def __init__(self, settings: Settings, announce: Callable[[Message], None]) -> None:
        self.levels: dict[str, int] = {}
        self._settings = settings
        self._announce = announce
        self._answers: dict[str, Evidence] | None = None
        self._explained: int = Stall.MOVING

    def inquire_if_all_stalled(self, hosts: Collection[str]) -> None:
        if self._answers is None and len(self.levels) >= len(hosts):
            level = min(self.levels.values())
            if level > self._explained or (level == Stall.STUCK and self._settings.hang_timeout):
                self._answers = {}
                self._announce(Inquiry())

    def answered(self, host: str, evidence: Evidence, hosts: Collection[str]) -> Cause | None:
        """Return the cause, once all have answered, if the attempt is to fail."""
        if self._answers is None:
            return None
        self._answers[host] = evidence
        self.levels[host] = evidence.stall
        if len(self._answers) < len(hosts):
            return None
        answers, self._answers = self._answers.values(), None
        level = min(self.levels.values())
        states = sorted((s for answer in answers for s in answer.states), key=lambda s: s.rank)
        if level == Stall.MOVING or all(state.state == "exited" for state in states):
            return None
        quiet = f"progress for {self._settings.patience:g} s"
        if level == Stall.STUCK:
            cause = explain_hang(states, f"No {quiet}")
            if self._settings.hang_timeout:
                return replace(cause, hung=True).cleaned(str)
            ending = "The job runs on. To end a job that hangs, set hang_timeout."
        else:
            cause = explain_hang(states, f"No visible {quiet}")
            ending = "The job runs on: a rank spins or uses a device, and may be working."
        self._explained = level
        cause = with_cleanup(cause, states, inferred=True)
        self._announce(Notice(clip(reason(Verdict(cause=cause)), _NOTICE_SIZE) + ending))
        return None
