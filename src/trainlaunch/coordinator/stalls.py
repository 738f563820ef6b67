"""The leader's part in finding a hang: when every host has stalled, it asks all for evidence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from trainlaunch.coordinator.messages import Evidence, Inquiry, Stalled, StallFound, Trouble
from trainlaunch.diagnose.activity import Stall
from trainlaunch.diagnose.hang import explain_hang, with_cleanup
from trainlaunch.job.settings import Settings


@dataclass
class Stalls:
    """In one step."""

    # Of the hosts that are not moving.
    levels: Mapping[str, Stall] = field(default_factory=dict)
    # None unless an inquiry is under way.
    answers: tuple[Evidence, ...] | None = None
    # How much has been said of the present stall.
    explained: Stall = Stall.MOVING

    def hear(
        self, host: str, report: Stalled | Evidence, hosts: int, settings: Settings
    ) -> Iterator[Inquiry | StallFound | Trouble]:
        self._note_level(host, report.level)
        if self.answers is None:
            level = self._least(hosts)
            if level > self.explained or (level == Stall.STUCK and settings.hang_timeout):
                self.answers = ()
                yield Inquiry(report.step)
        elif isinstance(report, Evidence):
            self.answers = answers = (*self.answers, report)
            if len(answers) == hosts:
                self.answers = None
                yield from self._explain(answers, settings)

    def _note_level(self, host: str, level: Stall) -> None:
        levels = {**self.levels, host: level}
        if level == Stall.MOVING:
            del levels[host]
            self.explained = Stall.MOVING  # The next stall is news again.
        self.levels = levels

    def _least(self, hosts: int) -> Stall:
        return min(self.levels.values()) if len(self.levels) == hosts else Stall.MOVING

    def _explain(
        self, answers: tuple[Evidence, ...], settings: Settings
    ) -> Iterator[StallFound | Trouble]:
        step, level = answers[0].step, self._least(len(answers))
        states = sorted((s for answer in answers for s in answer.states), key=lambda s: s.rank)
        if level == Stall.MOVING or all(state.state == "exited" for state in states):
            return
        what = "progress" if level == Stall.STUCK else "visible progress"
        cause = explain_hang(states, f"No {what} for {settings.patience:g} s")
        if level == Stall.STUCK and settings.hang_timeout:
            yield Trouble(step, replace(cause, hung=True).cleaned(str))
        else:
            self.explained = level
            yield StallFound(step, level, with_cleanup(cause, states, inferred=True).cleaned(str))
