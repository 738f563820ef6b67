"""The leader's part: hear every host out, halt them on the first cause, and give one verdict."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainlaunch.coordinator.messages import (
    Done,
    Evidence,
    Gone,
    Halt,
    Message,
    Result,
    Stalled,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.stalls import Stalls
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.hang import behind_secondary, with_cleanup
from trainlaunch.diagnose.verdict import first_cause, judge_failure, judge_stop
from trainlaunch.job.settings import Settings

# A rank that has just left its group gets this long to show why, before it is sent SIGTERM. One
# that is cleaning up is never sent it, so its exception does not depend on this.
_ECHO_PATIENCE = 2.0
# News of ranks that are gone is collected for this long, so that it costs each host few messages.
_GONE_INTERVAL = 0.5
_MOST_KILLED = 100


class Leader:
    def __init__(
        self, hosts: Sequence[str], settings: Settings, announce: Callable[[Message], None]
    ) -> None:
        self._hosts = hosts
        self._settings = settings
        self._announce = announce
        self._absent = set(hosts[1:])
        self._present = {hosts[0]}
        self._stop = ""
        self._begin_step()

    @property
    def absent(self) -> list[str]:
        return [host for host in self._hosts if host in self._absent]

    def joined(self, host: str) -> None:
        self._absent.discard(host)
        self._present.add(host)

    def heard(self, host: str, message: Message) -> None:
        if isinstance(message, Trouble):
            self._trouble(message.cause)
        elif isinstance(message, Stop) and not self._stop:
            self._stop = message.by
            self._announce(message)
        elif isinstance(message, Done):
            self._done[host] = message
        elif isinstance(message, Gone):
            self._gone |= message
            self._pass_on_gone_soon()
        elif not (self._causes or self._stop):
            self._weigh_stall(host, message)
        self._conclude_if_all_done()

    def lost(self, host: str, cause: Cause | None) -> None:
        self._present.discard(host)
        self._done.pop(host, None)
        if cause:
            self._trouble(cause)
            self._announce(Gone(host_lost=True))
        if self._done:
            self._conclude_if_all_done()

    def _begin_step(self) -> None:
        self._causes: list[Cause] = []
        self._done: dict[str, Done] = {}
        self._halted = False
        self._stalls = Stalls(self._settings, self._announce)
        self._patience: asyncio.TimerHandle | None = None
        self._gone = Gone()
        self._gone_timer: asyncio.TimerHandle | None = None

    def _trouble(self, cause: Cause) -> None:
        self._causes.append(cause)
        if not cause.is_secondary:
            self._halt()
        elif not self._patience:
            self._patience = asyncio.get_running_loop().call_later(_ECHO_PATIENCE, self._halt)

    def _weigh_stall(self, host: str, message: Message) -> None:
        if isinstance(message, Stalled):
            self._stalls.levels[host] = message.stall
            self._stalls.inquire_if_all_stalled(self._present)
        elif isinstance(message, Evidence):
            hang = self._stalls.answered(host, message, self._present)
            if hang:
                self._trouble(hang)

    def _halt(self) -> None:
        cause = first_cause(self._causes)
        if cause and not self._halted and not self._stop:
            self._halted = True
            self._announce(Halt(cause))
            self._pass_on_gone_soon()

    def _pass_on_gone_soon(self) -> None:
        def pass_on() -> None:
            gone, self._gone, self._gone_timer = self._gone, Gone(), None
            self._announce(gone)

        if self._halted and self._gone != Gone() and not self._gone_timer:
            self._gone_timer = asyncio.get_running_loop().call_later(_GONE_INTERVAL, pass_on)

    def _conclude_if_all_done(self) -> None:
        ending = self._causes or self._stop
        if len(self._done) < len(self._present) or (self._absent and not ending):
            return
        done = self._done
        fuller = {(c.host, c.rank): c for report in done.values() for c in report.causes}
        causes = [c if c.hung else fuller.get((c.host, c.rank), c) for c in self._causes]
        exits = [exit for report in done.values() for exit in report.exits]
        if self._stop and not self._halted:
            wrote = any(report.wrote for report in done.values())
            verdict = judge_stop(self._stop, causes, exits, wrote=wrote)
        else:
            states = [state for report in done.values() for state in report.states]
            inferred = None
            if (echo := first_cause(causes)) and echo.is_secondary:
                inferred = behind_secondary(echo, states)
            verdict = judge_failure([*causes, inferred] if inferred else causes, exits, self._stop)
            if cause := verdict.cause:
                cause = with_cleanup(cause, states, inferred=cause.hung or cause is inferred)
                verdict = replace(verdict, cause=cause)
        killed = [process for report in done.values() for process in report.killed]
        verdict = replace(verdict, killed=tuple(killed[:_MOST_KILLED]))
        if verdict.cause and len(self._present) < len(self._hosts):
            verdict = replace(verdict, cause=replace(verdict.cause, retry=False))
        for timer in filter(None, (self._patience, self._gone_timer)):
            timer.cancel()
        self._begin_step()
        self._announce(Result(verdict, {host: report.facts for host, report in done.items()}))
