"""Finds the process whose failure is behind that of an entry point.

It is the first rank to report an exception or an exit that is not secondary. A process that has
only passed on the failure of a child stands for that child.
"""

import math
import signal

from trainlaunch.diagnose import chains
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.tracebacks import Crash
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Descendant, Life, Rank


def find_culprit(tree: ProcessTree) -> Rank:
    entry = tree.entry
    failed: list[Rank] = [rank for rank in tree.trainers if rank.has_failed]
    if entry.crash and not chains.about_a_child(entry.crash):
        # A parent may end its ranks on purpose, and then fail for a reason of its own.
        failed = [rank for rank in failed if rank.error or rank.status != -signal.SIGTERM]
    is_first = all(entry.ended_at < rank.ended_at for rank in failed)
    if entry.has_failed and (tree.entry_is_rank or is_first):
        failed.append(entry)
    # An exception that was only being handled may yet have been survived, so it counts last.
    first = min(
        failed,
        key=lambda rank: (is_victim(rank), bool(rank.error and not rank.crash), rank.ended_at),
        default=entry,
    )
    return behind(tree, first)


def behind(tree: ProcessTree, process: Rank) -> Rank:
    """The process at which a failure began, if parents have only passed it on."""
    while child := _failed_child(tree, process):
        if child not in tree.nested:
            child.number = process.number
        process = child
    return process


def lost_a_peer(rank: Rank) -> bool:
    error = rank.error or rank.crash or (rank.exit_call and rank.exit_call.error)
    return bool(error and complaint_of(chains.trigger(error)))


def is_victim(rank: Rank) -> bool:
    """It lost a peer, or failed only when it was being ended."""
    return lost_a_peer(rank) or (rank.state >= Life.DOOMED and not rank.raised)


def follows_our_signal(tree: ProcessTree) -> bool:
    """Whether the entry point has failed only because we ended its ranks, or their launcher."""
    entry, members = tree.entry, tree.descendants.values()
    if tree.entry_is_rank or entry.state is Life.KILLED:
        return False
    if not (entry.was_signalled and entry.status):
        return False
    if entry.error and not chains.about_a_child(entry.error):
        return False
    # torchrun raises this for a signal, which the script may have passed on to it.
    launcher_left = any(it.crash and it.crash.kind == "SignalException" for it in members)
    return launcher_left or any(member.was_cut_short for member in members)


def last_words_since(tree: ProcessTree, culprit: Rank) -> float:
    """Output from before this time says nothing of its end: the script went on after it."""
    helpers = [it for it in tree.descendants.values() if it.crash and it not in tree.trainers]
    survived = [it.left_at for it in helpers if it.left_at < culprit.ended_at]
    call = culprit.exit_call
    return max((*survived, call.explained_since if call else -math.inf))


def _failed_child(tree: ProcessTree, parent: Rank) -> Descendant | None:
    if parent.running or parent.was_cut_short:
        return None
    if parent.crash:
        about = chains.about_a_child(parent.crash)
        child = _last_python(tree, _subject(about, parent)) if about else None
        # A tool's bare exit code says less than the exception, which has its command.
        tells = child and (child.crash or child.status < 0 or child.probe.snapshot.has_torch)
        return child if child and child.has_failed and tells else None
    child = _last_python(tree, parent.process.pid, but=parent)
    if not (child and child.has_failed) or parent.status < 0:
        return None
    if parent.exit_call and parent.exit_call.progressed_at > child.left_at:
        return None
    # A script often says something, or cleans up, between its trainer's failure and its own exit.
    if (child.crash or child.fault) and child.probe.snapshot.has_torch and not parent.claim:
        return child
    said_more = parent.output()[1] != child.output()[1]
    return (
        child if child.exit_code == parent.exit_code and not (child.crash and said_more) else None
    )


def _subject(about: Crash, parent: Rank) -> int:
    """The pid of the child whose command the exception gives, or else of the last to fail."""
    children = list(parent.own_probe.failed_children if parent.own_probe else ())
    named = [child for child in children if child.command and child.command in about.message]
    return (named or children)[-1].pid if children else 0


def _last_python(tree: ProcessTree, pid: int, but: Rank | None = None) -> Descendant | None:
    """That process itself, or of the nearest Pythons below it the last to end."""
    below = [it for it in tree.descendants.values() if pid in it.probe.lineage and it is not but]
    nearest = [it for it in below if not any(o.process.pid in it.probe.ancestors for o in below)]
    return max((it for it in nearest if not it.running), key=lambda it: it.ended_at, default=None)
