"""The leader's part in finding a hang: when every host has stalled, it asks all for evidence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from trainlaunch.coordinator.messages import (
    Evidence,
    Inquiry,
    Stalled,
    StallFound,
    StallOver,
    Trouble,
)
from trainlaunch.diagnose.hang import explain_hang, with_cleanup
from trainlaunch.diagnose.stall import Stall
from trainlaunch.job.settings import Settings

_ONLY_ONE_HOST = "These are only the ranks of {}. The other hosts' logs show theirs."


@dataclass
class Stalls:
    """In one step."""

    # Of the hosts that are not moving.
    levels: Mapping[str, Stall] = field(default_factory=dict)
    # By host. None unless an inquiry is under way.
    answers: Mapping[str, Evidence] | None = None
    # The level that the hosts have kept since it was explained.
    explained: Stall = Stall.MOVING
    # The last level and stacks that were told since there was progress.
    told: tuple[Stall, str] | None = None

    def hear(
        self, host: str, report: Stalled | Evidence, hosts: int, settings: Settings
    ) -> Iterator[Inquiry | StallFound | StallOver | Trouble]:
        if self.told and report.level == Stall.MOVING and report.seconds:
            self.told = None
            yield StallOver(report.step, report.seconds)
        levels = {**self.levels, host: report.level}
        self.levels = {name: level for name, level in levels.items() if level}
        self.explained = min(self.explained, self._least(hosts))
        if self.answers is None:
            level = self._least(hosts)
            is_final = level == Stall.STUCK and bool(settings.hang_timeout)
            if level > self.explained or is_final:
                self.answers = {}
                yield Inquiry(report.step, is_final)
        elif isinstance(report, Evidence):
            self.answers = answers = {**self.answers, host: report}
            if len(answers) == hosts:
                self.answers = None
                yield from self._explain(list(answers.values()), settings)

    def _least(self, hosts: int) -> Stall:
        return min(self.levels.values()) if len(self.levels) == hosts else Stall.MOVING

    def _explain(
        self, answers: list[Evidence], settings: Settings
    ) -> Iterator[StallFound | Trouble]:
        step, level = answers[0].step, self._least(len(answers))
        states = sorted((s for answer in answers for s in answer.states), key=lambda s: s.rank)
        if level == Stall.MOVING or all(state.state == "exited" for state in states):
            return
        what = "visible progress" if level == Stall.BUSY else "progress"
        # Each host learns its limits from its own ranks' steps.
        _, seconds = min((answer.level, answer.seconds) for answer in answers)
        cause = explain_hang(states, f"No {what} for {seconds:g} s")
        if level == Stall.STUCK and settings.hang_timeout:
            yield Trouble(step, replace(cause, hung=True).cleaned(str))
            return
        if len(answers) == 1 and any(it.claim and it.claim.size > len(states) for it in states):
            cause = replace(cause, advice=_ONLY_ONE_HOST.format(cause.host))
        told, self.explained, self.told = self.told, level, (level, cause.detail)
        if told != self.told:  # Else a rank has only been busy for a while in between.
            yield StallFound(step, level, with_cleanup(cause, states, inferred=True).cleaned(str))
