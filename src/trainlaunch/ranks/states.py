"""Says where a rank stands: its stack, its workers' lines and its last collectives."""

import asyncio
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile

from trainlaunch.diagnose.evidence import RankState, Snapshot, aborted_state, rank_state
from trainlaunch.diagnose.last_words import dying_words, python_dump
from trainlaunch.diagnose.tracebacks import Frame, dumped_stack, place, user_frames
from trainlaunch.job.secrets import Redactor
from trainlaunch.metrics.samples import fetching
from trainlaunch.probe.link import HISTORY, HISTORY_WITH_LINES, STACK, WORKER
from trainlaunch.process import signals
from trainlaunch.ranks.probes import ProbeLink
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Rank

_ANSWER_TIMEOUT = 1.0
_MOST_WORKERS = 4
# A native call has no frame, so only its line shows it.
_RUNS_A_CHILD = re.compile(r"\b(system|waitpid|popen)\(")
_LOADER, _POOLS = "torch/utils/data/", ("/multiprocessing/", "/concurrent/futures/")


@dataclass(frozen=True)
class Questioning:
    host: str
    code: str
    redact: Redactor
    # The ranks are about to be ended. Only then do they get signals, which can cut a native call
    # short, and only then are the recorder's lines read.
    is_final: bool

    async def state_of(self, tree: ProcessTree, rank: Rank) -> RankState:
        agent = next((claim for claim in tree.claims if claim.of_agent), None)
        base = RankState(rank.number, self.host, "unknown", claim=rank.claim or agent)
        probe, snapshot, crash = rank.main_probe, Snapshot(), None
        if probe and rank.running and not rank.crashed.is_set():
            base, snapshot = await self._question(base, tree, probe)
            # A script that only waits for another says less than that one.
            while not probe.claim and _runs_a_child(snapshot) and (child := _child(tree, probe)):
                probe = child
                base, snapshot = await self._question(base, tree, probe)
        # It may have ended while it was being asked.
        if rank.crashed.is_set() or (not rank.running and rank.exit_code):
            base = replace(base, state="failed")
            if probe and probe.crash:
                snapshot, crash = probe.crash_snapshot, probe.crash
            elif rank.exit_code == 128 + signal.SIGABRT:
                return self._aborted_state(rank, base)
        elif not rank.running:
            base, snapshot = replace(base, state="exited"), Snapshot()
        return rank_state(base, snapshot, crash, self.code, self.redact)

    def _aborted_state(self, rank: Rank, base: RankState) -> RankState:
        _, stderr = rank.output()
        # The main thread's. The one that aborts is the transport's own.
        stack = dumped_stack(rank.fault or python_dump(stderr), thread=None)
        state = rank_state(base, Snapshot(stack), None, self.code, self.redact)
        return aborted_state(state, dying_words(stderr))

    async def _question(
        self, base: RankState, tree: ProcessTree, probe: ProbeLink
    ) -> tuple[RankState, Snapshot]:
        processes = signals.tree(probe.process)
        stopped = any(map(signals.is_stopped, processes[:1]))
        if stopped and self.is_final:
            signals.send(processes[:1], signal.SIGCONT)
        state, snapshot = "stopped" if stopped else "running", Snapshot()
        if await probe.ask(HISTORY_WITH_LINES if self.is_final else HISTORY, _ANSWER_TIMEOUT):
            snapshot = probe.snapshot
        elif processes and not stopped:
            state = "holds the GIL"
            snapshot = Snapshot(await probe.stack_by_signal() if self.is_final else ())
        stacks: list[Sequence[Frame]] = []
        in_loader = any(_LOADER in frame.file for frame in snapshot.stack)
        if in_loader or any(pool in frame.file for pool in _POOLS for frame in snapshot.stack):
            below = (it for it in tree.workers if probe.process.pid in it.ancestors)
            workers = [it for it in below if (it.role == WORKER) == in_loader]
            stacks += await asyncio.gather(*map(self._work_of, workers))
        if not (in_loader or any(stacks)):
            stacks += filter(user_frames, snapshot.threads)
        places = dict.fromkeys(place(stack, self.code) for stack in stacks if stack)
        return replace(base, state=state, workers=tuple(places)[:_MOST_WORKERS]), snapshot

    async def _work_of(self, worker: ProbeLink) -> Sequence[Frame]:
        """Its own part of its stack, which begins with its parent's. Empty if it is idle."""
        stack: Sequence[Frame] = ()
        if await worker.ask(STACK, _ANSWER_TIMEOUT):
            stack = worker.snapshot.stack
        elif self.is_final:
            stack = await worker.stack_by_signal()
        if worker.role == WORKER:
            return fetching(stack)
        return user_frames(list(dropwhile(lambda frame: frame.function != "_bootstrap", stack)))


def _runs_a_child(snapshot: Snapshot) -> bool:
    in_library = any(frame.file.endswith("/subprocess.py") for frame in snapshot.stack[-3:])
    return in_library or bool(_RUNS_A_CHILD.search(snapshot.source))


def _child(tree: ProcessTree, parent: ProbeLink) -> ProbeLink | None:
    """The nearest Python below it that has a probe, and of several the latest."""
    live = [it for it in reversed(tree.probes) if it.listens and not it.closed.is_set()]
    below = [probe for probe in live if parent.process.pid in probe.ancestors]
    return min(below, key=lambda probe: len(probe.ancestors), default=None)
