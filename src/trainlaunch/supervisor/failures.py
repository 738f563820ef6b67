"""Finds which of this host's ranks is at fault in a launch, and reports why.

The culprit is the first rank to report an exception or an exit that is not secondary. A failure is
secondary if the rank has only lost a peer, or failed only while it was being ended. If no rank
qualifies, the entry point's status and last lines are the cause. A parent that has only passed on
its child's failure is replaced by that child.

The launch calls `Failures.note` when an entry point raises or exits. That finds the culprit, has
`diagnose/failure.py` word its evidence as a `Cause`, and sends that to the leader. The leader then
halts all hosts, and `shutdown.py` ends their ranks. Finally `Failures.summary` reports each exit.
"""

import math
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from trainlaunch.coordinator.events import Unwinding
from trainlaunch.coordinator.messages import Done
from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.broken import RankDevice, as_lost
from trainlaunch.diagnose.cause import NO_RANK, Cause, RankExit
from trainlaunch.diagnose.failure import SCRIPT, ExitEvidence, explain
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.shortage import FullDisk
from trainlaunch.diagnose.tracebacks import Crash, awaited_function, last_traceback, user_frames
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.hardware.devices import visible_ids
from trainlaunch.job.job import Job
from trainlaunch.planning import program_of
from trainlaunch.ranks.missing_probes import MissingProbes
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Descendant, Lifecycle, Rank
from trainlaunch.runners.plan import Plan
from trainlaunch.supervisor.outcome import script_reason
from trainlaunch.supervisor.reporter import Halting, Reporter
from trainlaunch.supervisor.shortages import Shortages


class Failures:
    """Keeps the cause of each rank that has failed in one launch on this host."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        halting: Halting,
        reporter: Reporter,
        missing_probes: MissingProbes,
        shortages: Shortages,
    ) -> None:
        self.causes: dict[Rank, Cause] = {}
        self._job = job
        self._halting = halting
        self._reporter = reporter
        self._missing_probes = missing_probes
        self._plan = plan
        self._shortages = shortages
        # A rank's exit may free the disk, so each rank keeps what was found when it first failed.
        self._full_disks: dict[Rank, FullDisk | None] = {}
        # Only the first rank with each kind of cause is reported to the leader.
        self._reported: dict[tuple[bool, ...], Rank] = {}

    def note(self, tree: ProcessTree) -> None:
        """Find and report the failure in a tree, if there is one.

        For an uncaught exception this is called twice: at once, and when the rank has exited.
        """
        entry, rank = tree.entry, _find_culprit(tree)
        # A nested rank on a broken device is the culprit even if another rank failed before it.
        failed = (nested for nested in tree.nested if nested.has_failed)
        if tree.nested and (found := self._find_broken(tree, [rank, *failed])):
            rank, _ = found
        if not rank.has_failed or (rank not in tree.trainers and _follows_our_signal(tree)):
            return
        if self._was_only_slow(rank):
            return
        known, cause = self.causes.get(rank), self._explain(tree, rank)
        if rank is not entry and (later := self._later_failure(tree, rank)):
            cause = replace(cause, advice=f"{cause.advice} {later}".strip())
        if known and _is_less_reliable(cause, known, rank):
            cause = replace(known, exit_code=cause.exit_code)
        # A rank that fails only while we or its launcher are ending it is not the cause.
        is_being_ended = rank.state is Lifecycle.PEER_FAILED or (
            rank.was_signalled and self._halting.cause
        )
        # An exception that we learn of after the halt may have been raised long before it, in a
        # rank that was still cleaning up. Marking it as `unwinding` tells the leader so.
        is_late_news = rank.error and self._halting.begun.is_set()
        is_old = rank.raised or (rank is not entry and not rank.was_signalled)
        if is_being_ended and _is_victim(rank) and not cause.broken:
            cause = replace(cause, is_secondary=True)
        elif not cause.is_secondary and (known.unwinding if known else is_late_news and is_old):
            cause = replace(cause, unwinding=True)
        self._report(rank, cause)

    async def look_for_exceptions(self, trees: Sequence[ProcessTree]) -> None:
        """Report the exceptions that ranks are still handling, without ending any rank.

        A host that does not share its fate is never halted, so it must be asked for these.
        """
        for tree in trees:
            await tree.look_for_exceptions(tree.members)
            await tree.settle()
            rank = _find_culprit(tree)
            if rank.error or (rank is not tree.entry and rank.has_failed):
                cause = self._explain(tree, rank)
                self._reporter.post(Unwinding(cause.cleaned(self._reporter.redact)))

    def note_lost_gpus(self, lost: Mapping[int, str]) -> None:
        """Put the failure down to the GPUs that the driver has lost, unless a cause names one."""
        if lost and not any(cause.broken for cause in self.causes.values()):
            rank = min(self.causes, key=lambda rank: self.causes[rank].is_secondary)
            self._report(rank, as_lost(self.causes[rank], lost))

    def summary(self, trees: Sequence[ProcessTree]) -> Done:
        """This host's report at the end of the launch: how each rank exited, and the causes."""
        if self._halting.cause or self.causes:
            self._note_broken_devices(trees)
        exits = [exit for tree in trees for exit in self._exits(tree)]
        # A rank that never started counts as one that the signal ended.
        unstarted = self._plan.local_ranks - len(trees)
        exits += [RankExit(NO_RANK, self._job.host, TERMINATED)] * unstarted
        causes = tuple(self.causes[rank] for rank in dict.fromkeys(self._reported.values()))
        return Done(self._reporter.phase, exits=tuple(exits), causes=causes)

    def _was_only_slow(self, rank: Rank) -> bool:
        """Whether the others timed out while this rank did ordinary work in an `except` block.

        A script may rebuild a missing cache there, for example. The exception is then not a
        failure.
        """
        cause, probe = self._halting.cause, rank.own_probe
        if not (cause and cause.timed_out and probe and rank.error) or rank.crash:
            return False
        return not awaited_function(probe.snapshot.stack)

    def _report(self, rank: Rank, cause: Cause) -> None:
        self.causes[rank] = cause
        sort = cause.is_secondary, cause.unwinding, cause.on_device, bool(cause.broken)
        if sort not in self._reported:
            self._reported[sort] = rank
            self._reporter.trouble(cause)

    def _note_broken_devices(self, trees: Sequence[ProcessTree]) -> None:
        """Check the ranks that were ended too, as a rank may log a broken device and then hang."""
        for tree in trees:
            if any(cause.broken for cause in self.causes.values()):
                return
            ended = (
                rank for rank in (*tree.nested, tree.entry) if rank.state >= Lifecycle.PEER_FAILED
            )
            if found := self._find_broken(tree, ended):
                self._report(*found)

    def _find_broken(self, tree: ProcessTree, ranks: Iterable[Rank]) -> tuple[Rank, Cause] | None:
        """The rank, if any, whose evidence shows a broken device.

        Nested ranks share their output, so all of them may show it. Those that have not lost a peer
        are therefore tried first.
        """
        for rank in sorted(ranks, key=lambda rank: (_lost_a_peer(rank), rank.ended_at)):
            if (cause := self._explain(tree, rank)).broken:
                return rank, cause
        return None

    def _placement(self, rank: Rank) -> RankDevice:
        job, probe = self._job, rank.main_probe
        given = self._plan.rank_environment(job.environ, rank.process.keeper_env).get("LOCAL_RANK")
        index = int(given) if given and given.isdecimal() else None
        visible = visible_ids(job.machine, job.environ)
        return RankDevice(probe.local_rank if probe and probe.has_local_rank else index, visible)

    def _later_failure(self, tree: ProcessTree, culprit: Rank) -> str:
        """A sentence on how the script itself failed after its ranks had, or "" if it did not.

        We cannot tell whether one failure led to the other, so the reason gives both.
        """
        entry, last = tree.entry, _origin_of_failure(tree, tree.entry)
        if tree.entry_is_rank or entry.was_signalled or last in (culprit, *tree.nested):
            return ""
        error = last.crash or (last.exit_call and last.exit_call.error)
        if not error or exceptions.about_a_child(error) or not user_frames(error.frames):
            return ""
        cause = self._explain(tree, last)
        return f"The script went on after that, and then failed: {cause.brief} ({cause.place})."

    def _exits(self, tree: ProcessTree) -> list[RankExit]:
        """How a tree's ranks ended.

        An entry point that has only started ranks is listed only if it adds something to theirs.
        """
        entry, own = tree.entry, self._exit(tree.entry)
        ended = [self._exit(r) for r in tree.trainers if r.was_signalled and r.status_is_known]
        # The Pythons below it may have been mere helpers, whose exits say nothing about a save.
        if not tree.nested and entry.was_cut_short:
            ended = []
        failed = [
            self._exit(rank)
            for rank in tree.nested
            if entry.status and rank.status and not rank.was_signalled
        ]
        if _follows_our_signal(tree):
            return [*(ended or [replace(own, code=TERMINATED)]), *failed]
        succeeded_alone = not entry.status and not any(exit.code == 0 for exit in ended)
        if tree.entry_is_rank or entry in self.causes or succeeded_alone or not ended:
            return [own, *ended, *failed]
        if own.killed and not (tree.only_launcher_was_left or any(e.killed for e in ended)):
            return [replace(own, rank=NO_RANK), *ended, *failed]
        return [*ended, *failed]

    def _exit(self, rank: Rank) -> RankExit:
        cause, had_handler = self.causes.get(rank), rank.state is Lifecycle.HANDLING_SIGNAL
        # mp.spawn's workers exit with 0 when they are interrupted or their parent dies. Without a
        # handler they cannot have saved, so that 0 is not a success.
        unsaved = isinstance(rank, Descendant) and rank.was_signalled and not had_handler
        return RankExit(
            rank.number,
            self._job.host,
            rank.exit_code or (TERMINATED if unsaved else 0),
            terminated=rank.was_signalled,
            killed=rank.state is Lifecycle.KILLED,
            is_secondary=cause.is_secondary if cause else _lost_a_peer(rank),
            had_handler=had_handler,
            timed_out=bool(cause and cause.timed_out),
        )

    def _full_disk(self, rank: Rank, stderr: str) -> FullDisk | None:
        if rank not in self._full_disks and rank.has_failed and not _lost_a_peer(rank):
            error = rank.error or (rank.exit_call.error if rank.exit_call else None)
            self._full_disks[rank] = self._shortages.full_disk(error, stderr)
        return self._full_disks.get(rank)

    def _explain(self, tree: ProcessTree, rank: Rank) -> Cause:
        """Collect all the evidence of a rank's end, and turn it into a `Cause`."""
        job, entry, probe = self._job, tree.entry, rank.own_probe
        for relay in rank.process.relays:
            relay.read_ahead()
        stdout, stderr = rank.output()
        # If the rank is still running or we ended it, report its exception and not our signal.
        is_ours = rank.running or rank.was_cut_short
        last_words = rank.output(since=_relevant_output_since(tree, rank))
        full_disk = self._full_disk(rank, last_words[1])
        evidence = ExitEvidence(
            host=job.host,
            rank=rank.number,
            code_folder=self._plan.code_folder,
            status=1 if is_ours and rank.error else rank.status,
            crash=rank.error,
            exit_call=rank.exit_call.error if rank.exit_call else None,
            fault=rank.fault,
            children={it.pid: it.status for it in probe.failed_children} if probe else {},
            worker_faults=tree.worker_faults,
            stdout=stdout,
            stderr=stderr,
            last_words=last_words,
            oom_killed=self._shortages.has_had_a_kill(),
            has_outlived_kill=self._shortages.has_outlived_kill(),
            memory=self._shortages.memory_at_peak(of_shared=full_disk is not None),
            full_disk=full_disk,
            step=self._shortages.step_of(rank.number),
            script_reason=script_reason(job.paths),
            has_other_machines=_has_other_machines(job),
            program=program_of(self._plan) or SCRIPT,
            placement=self._placement(rank),
        )
        if job.settings.probe and not tree.probes and rank.status == 1 and last_traceback(stderr):
            self._missing_probes.warn("the Python that failed")
        cause = explain(evidence)
        # The job's exit code is the entry point's own, even if a nested rank is at fault.
        if entry.status > 0 and not entry.was_signalled:
            cause = replace(cause, exit_code=entry.exit_code)
        elif is_ours:
            cause = replace(cause, exit_code=1)
        is_numbered = not isinstance(rank, Descendant) or rank.is_numbered
        return cause if is_numbered else replace(cause, rank=None)


def _has_other_machines(job: Job) -> bool:
    """Under torchrun, hosts that share a machine differ only in the number after their name."""
    return not job.placement.local_run and len({it.partition("#")[0] for it in job.hosts}) > 1


def _find_culprit(tree: ProcessTree) -> Rank:
    """The process that is at fault in a tree. It is the entry point if no other has failed."""
    entry = tree.entry
    failed: list[Rank] = [rank for rank in tree.trainers if rank.has_failed]
    if entry.crash and not exceptions.about_a_child(entry.crash):
        # A parent may end its ranks on purpose, and then fail for a reason of its own.
        failed = [rank for rank in failed if rank.error or rank.status != -signal.SIGTERM]
    is_first = all(entry.ended_at < rank.ended_at for rank in failed)
    if entry.has_failed and (tree.entry_is_rank or is_first):
        failed.append(entry)
    # Victims count last. Before them come ranks whose exception was only being handled, as they
    # might have survived it. Among equals, the first to end is at fault.
    first = min(
        failed,
        key=lambda rank: (_is_victim(rank), bool(rank.error and not rank.crash), rank.ended_at),
        default=entry,
    )
    return _origin_of_failure(tree, first)


def _origin_of_failure(tree: ProcessTree, process: Rank) -> Rank:
    """Follow a failure down through the parents that have only passed it on."""
    while child := _failed_child(tree, process):
        if child not in tree.nested:
            child.number = process.number
        process = child
    return process


def _lost_a_peer(rank: Rank) -> bool:
    """Whether the rank's exception says that a peer left, timed out or disagreed."""
    error = rank.error or rank.crash or (rank.exit_call and rank.exit_call.error)
    return bool(error and complaint_of(exceptions.trigger(error)))


def _is_victim(rank: Rank) -> bool:
    """Whether the rank lost a peer, or failed only while it was being ended."""
    return _lost_a_peer(rank) or (rank.state >= Lifecycle.PEER_FAILED and not rank.raised)


def _follows_our_signal(tree: ProcessTree) -> bool:
    """Whether the entry point has failed only because we ended its ranks, or their launcher."""
    entry, members = tree.entry, tree.descendants.values()
    if tree.entry_is_rank or entry.state is Lifecycle.KILLED:
        return False
    if not (entry.was_signalled and entry.status):
        return False
    if entry.error and not exceptions.about_a_child(entry.error):
        return False
    # torchrun raises this for a signal, which the script may have passed on to it.
    launcher_left = any(it.crash and it.crash.kind == "SignalException" for it in members)
    return launcher_left or any(member.was_cut_short for member in members)


def _is_less_reliable(later: Cause, known: Cause, rank: Rank) -> bool:
    """Whether the cause found at a rank's exit is worse than the one found at its exception.

    The output in between can bury the line about a broken device. It can also tell of the peers
    that this rank brought down, and so make its own failure look secondary.
    """
    if known.broken:
        return not later.broken
    by_its_log = later.is_secondary and rank.crash is not None and not _lost_a_peer(rank)
    return by_its_log and not known.is_secondary


def _relevant_output_since(tree: ProcessTree, culprit: Rank) -> float:
    """The time before which output cannot explain the culprit's end.

    That excludes the traceback of a helper whose failure the script survived, and what the script
    printed well before it called exit.
    """
    helpers = [it for it in tree.descendants.values() if it.crash and it not in tree.trainers]
    survived = [it.script_ended_at for it in helpers if it.script_ended_at < culprit.ended_at]
    call = culprit.exit_call
    return max((*survived, call.explained_since if call else -math.inf))


def _failed_child(tree: ProcessTree, parent: Rank) -> Descendant | None:
    """The child whose failure this parent has only passed on, if there is one."""
    if parent.running or parent.was_cut_short:
        return None
    if parent.crash:
        about = exceptions.about_a_child(parent.crash)
        child = _last_python(tree, _subject(about, parent)) if about else None
        # The parent's exception has the command, so it says more than a tool's bare exit code.
        tells = child and (child.crash or child.status < 0 or child.probe.snapshot.has_torch)
        return child if child and child.has_failed and tells else None
    child = _last_python(tree, parent.process.pid, but=parent)
    if not (child and child.has_failed) or parent.status < 0:
        return None
    if parent.exit_call and parent.exit_call.progressed_at > child.script_ended_at:
        return None
    # A crashed child that had torch is the trainer. It is at fault even if the parent went on to
    # print something or clean up. A helper is at fault only if the parent just repeats its exit.
    if (child.crash or child.fault) and child.probe.snapshot.has_torch and not parent.registration:
        return child
    said_more = parent.output()[1] != child.output()[1]
    return (
        child if child.exit_code == parent.exit_code and not (child.crash and said_more) else None
    )


def _subject(about: Crash, parent: Rank) -> int:
    """The pid of the child whose command is in the exception, or else of the last one to fail."""
    children = list(parent.own_probe.failed_children if parent.own_probe else ())
    named = [child for child in children if child.command and child.command in about.message]
    return (named or children)[-1].pid if children else 0


def _last_python(tree: ProcessTree, pid: int, but: Rank | None = None) -> Descendant | None:
    """The Python with this pid or else, of the nearest Pythons below it, the last to end."""
    below = [it for it in tree.descendants.values() if pid in it.probe.lineage and it is not but]
    nearest = [it for it in below if not any(o.process.pid in it.probe.ancestors for o in below)]
    return max((it for it in nearest if not it.running), key=lambda it: it.ended_at, default=None)
