"""Keeps this host's record up to date. A thread writes it, so that a slow disk delays nothing."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainlaunch import __version__
from trainlaunch.background import in_background
from trainlaunch.coordinator.messages import Begin
from trainlaunch.coordinator.phases import JOIN, LINGER, PREPARE, RESET
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import Call, RankState
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.job import Job
from trainlaunch.job.paths import Paths
from trainlaunch.job.secrets import Redactor
from trainlaunch.record.format import (
    FOLDER,
    FORMAT,
    PlanSummary,
    RankStatus,
    Record,
    StoredBlame,
    StoredCall,
    StoredCause,
    StoredPhase,
    StoredRank,
    StoredRegistration,
    StoredStall,
    StoredVerdict,
)
from trainlaunch.runners.environment import CONTRACT
from trainlaunch.runners.plan import Plan
from trainlaunch.serial import dump


class RecordWriter:
    """Notes the job's plan, phases and verdict in the record."""

    def __init__(self, job: Job, redact: Redactor) -> None:
        # While a write is under way, its task is in this set.
        self.writing: set[asyncio.Task[None]] = set()
        self._paths = job.paths
        self._redact = redact
        self._warnings = job.warnings
        self._origin = time.monotonic() - job.age
        # `Progress` sets this to add the figures of training, memory and GPUs before each write.
        self.with_figures: Callable[[Record, float], Record] = lambda record, _: record
        # The supervisor sets this to give the ranks of the latest launch.
        self.ranks: Callable[[], tuple[RankStatus, ...]] = tuple
        started = time.time() - job.age
        self._record = Record(
            FORMAT, __version__, job.name, job.host, job.hosts, job.instance_type, started
        )

    @property
    def record(self) -> Record:
        return self._record

    def planned(self, plan: Plan) -> None:
        redact = self._redact
        summary = PlanSummary(
            plan.runner,
            plan.why,
            plan.local_ranks,
            plan.world_size,
            redact.arguments(plan.script),
            redact.arguments(plan.launcher),
            {
                name: redact.value(name, v.value)
                for name, v in plan.env.items()
                if v.why != CONTRACT
            },
            tuple(map(redact, (*self._warnings, *plan.warnings))),
        )
        self._record = replace(self._record, plan=summary)

    def note(self, order: Begin, ranks: tuple[RankState, ...]) -> None:
        """`ranks` are where this host's ranks stood at the end of the latest launch."""
        phase, verdict = order.phase, order.verdict
        if phase.name in (JOIN, PREPARE):
            self._begin(phase.name)
        elif phase.name == RESET and phase.outline:
            self._begin(phase.outline.stage, phase.attempt)
        elif phase.name == LINGER:
            *earlier, last = self._record.phases
            failed = tuple(map(stored_rank, ranks)) if verdict.cause else ()
            judged = replace(last, verdict=stored_verdict(verdict), ranks=failed)
            self._record = replace(self._record, phases=(*earlier, judged), stall=None)
            if verdict.exit_code == 0:
                self._begin(phase.name)

    def close(self, verdict: Verdict) -> None:
        self._record = replace(self._record, verdict=stored_verdict(verdict), stall=None)
        self.write()

    def now(self) -> float:
        return self.clock(time.monotonic())

    def clock(self, monotonic: float) -> float:
        return round(monotonic - self._origin, 3)

    def note_stall(self, cause: Cause | None, since: float = 0.0) -> None:
        """`since` is a monotonic time. With no cause, the stall is over."""
        stall = StoredStall(self.clock(since), _stored_cause(cause)) if cause else None
        self._record = replace(self._record, stall=stall)
        self.write()

    def write(self) -> None:
        now = self._extend()
        record = replace(self._record, updated=round(time.time(), 3), ranks=self.ranks())
        self._record = self.with_figures(record, now)
        if not self.writing:
            self.writing.add(asyncio.create_task(self._catch_up()))

    def _begin(self, name: str, attempt: int = 0) -> None:
        """Begin a phase, which ends the one before."""
        now = self._extend()
        earlier = self._record.phases
        phases = (*earlier, StoredPhase(name, now if earlier else 0.0, now, attempt))
        self._record = replace(self._record, phases=phases)
        self.write()

    def _extend(self) -> float:
        """Move the end of the current phase to now, and give that time."""
        now = self.now()
        phases = self._record.phases
        extended = (*phases[:-1], *(replace(last, end=now) for last in phases[-1:]))
        self._record = replace(self._record, phases=extended)
        return now

    async def _catch_up(self) -> None:
        """Write until the file is current. Versions that a slow write has missed are skipped."""
        saved = None
        try:
            while saved is not self._record:
                saved = self._record
                await in_background(partial(save, saved, self._paths))
        finally:
            self.writing.clear()


def record_path(paths: Paths, host: str) -> Path:
    return paths.kept / FOLDER / f"{host}.json"


def save(record: Record, paths: Paths) -> None:
    path = record_path(paths, record.host)
    draft = path.with_suffix(".part")
    # A job must not fail because its record cannot be written.
    with suppress(OSError):
        paths.make_folder(path.parent)
        try:
            draft.write_text(json.dumps(dump(record)))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def stored_verdict(verdict: Verdict) -> StoredVerdict:
    cause = _stored_cause(verdict.cause) if verdict.cause else None
    return StoredVerdict(verdict.exit_code, cause, verdict.stop, verdict.aftermath, verdict.killed)


def stored_rank(state: RankState) -> StoredRank:
    registration = None
    if own := state.registration:
        registration = StoredRegistration(
            own.rank, own.size, own.address, own.stage, own.launcher, own.of_agent
        )
    return StoredRank(
        rank=state.rank,
        host=state.host,
        state=state.state,
        place=state.place,
        stack=state.stack,
        inside=state.inside,
        calls=tuple(map(_stored_call, state.calls)),
        reached=state.reached,
        groups=state.groups,
        workers=state.workers,
        refused=_stored_call(state.refused) if state.refused else None,
        handling=state.handling,
        overrun=state.overrun,
        claim=registration,
        peers=state.peers,
        held_up=state.held_up,
        uses_nccl=state.uses_nccl,
        connects=state.connects,
    )


def _stored_cause(cause: Cause) -> StoredCause:
    blame = None
    if found := cause.finding:
        blame = StoredBlame(found.advice, found.host, found.rank, found.with_output)
    return StoredCause(
        headline=cause.headline,
        host=cause.host,
        rank=cause.rank,
        place=cause.place,
        advice=cause.advice,
        detail=cause.detail,
        script_reason=cause.script_reason,
        exit_code=cause.exit_code,
        echo=cause.is_secondary,
        retry=cause.retry,
        hung=cause.hung,
        timed_out=cause.timed_out,
        unwinding=cause.unwinding,
        gave_up=cause.gave_up,
        finding=blame,
        broken=cause.broken,
        on_device=cause.on_device,
        step=cause.step,
    )


def _stored_call(call: Call) -> StoredCall:
    return StoredCall(
        stream=call.stream,
        number=call.number,
        operation=call.operation,
        tensors=call.tensors,
        signature=call.signature,
        pending=call.pending,
        place=call.place,
        peer=call.peer,
    )
