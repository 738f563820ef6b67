"""Finds the process whose failure is behind that of an entry point."""

import math
import signal

from trainlaunch.diagnose import chains
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.tracebacks import Crash, user_frames
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.probes import ProbeLink, Reaped
from trainlaunch.monitor.rank import Descendant, Rank

# What a parent raises by hand when it has looked at an exit code.
_GENERIC = ("Exception", "RuntimeError", "AssertionError")
# Seconds between a child's end and its parent's, beyond which the parent has gone on.
_AT_ONCE = 2.0


def find_culprit(family: Family) -> Rank:
    """The deepest real failure, or else the entry point. Ask only once that has failed."""
    nested = dict.fromkeys([*family.entry.winding_down, *family.nested])
    failed: list[Rank] = [r for r in nested if has_failed(r) and not _was_survived(family, r)]
    # Of worlds that run side by side, the last to fail is the one that ended the script.
    claims = [r.claim for r in sorted(failed, key=lambda r: r.left_at or math.inf) if r.claim]
    failed = [r for r in failed if not r.claim or r.claim.address == claims[-1].address]
    if family.entry_is_rank and has_failed(family.entry):
        failed.append(family.entry)
    culprit = min(failed, key=_suspicion, default=family.entry)
    while child := _failed_child(family, culprit):
        if child not in family.nested:
            child.number = culprit.number
        culprit = child
    return culprit


def has_failed(rank: Rank) -> bool:
    if not (rank.running or rank.status):
        return False
    return bool(rank.crash or rank.unwinding or not (rank.running or rank.was_cut_short))


def is_victim(rank: Rank) -> bool:
    """It lost a peer, or failed only when it was being ended."""
    crash = rank.crash or rank.unwinding
    if crash and complaint_of(chains.trigger(crash)):
        return True
    return (rank.doomed or rank.terminated) and not rank.unwinding


def follows_our_signal(family: Family) -> bool:
    """Whether the entry point has failed only because we ended its ranks, or their launcher."""
    entry = family.entry
    if family.entry_is_rank or not (entry.terminated and entry.status) or entry.killed:
        return False
    if entry.crash and not chains.about_a_child(entry.crash):
        return False
    signalled = {process.pid for process in entry.signalled}
    children = (child for probe in family.probes for child in probe.failed_children)
    # The script may have passed the signal on to torchrun itself.
    passed_on = any(p.crash and p.crash.kind == "SignalException" for p in family.probes)
    return (
        entry.launcher_was_signalled
        or passed_on
        or any(
            child.pid in signalled and child.status in (-signal.SIGTERM, TERMINATED)
            for child in children
        )
    )


def went_on_to_fail(family: Family) -> Rank | None:
    """The process with which an entry point has failed in its turn, well after its ranks."""
    entry, ends = family.entry, [rank.process.exited_at for rank in family.nested]
    if family.entry_is_rank or entry.running or entry.terminated or not (ends and entry.status):
        return None
    later = [m for m in family.descendants.values() if m.probe.opened_at > max(ends)]
    if last := next((m for m in reversed(later) if m.probe.is_first), None):
        return last if last.crash and entry.status == 1 else None
    own = entry.probes.get(entry.process.pid)
    if own and own.failed_children and entry.left_at and not own.crash:
        return entry if entry.left_at - own.failed_children[-1].time > _AT_ONCE else None
    return None


def survived_tracebacks(family: Family, culprit: Rank) -> list[str]:
    """Of helpers. They are in the same output as the culprit's last words."""
    end = culprit.left_at or culprit.process.exited_at

    def was_survived(helper: Descendant) -> bool:
        if helper.probe.is_first:
            return culprit.failed_after(helper.probe)
        went_on = end - helper.process.exited_at > _AT_ONCE and not helper.probe.listens
        return bool(culprit.status != 1 or culprit.crash or went_on)

    helpers = [m for m in family.descendants.values() if m not in (culprit, *family.nested)]
    return [helper.crash.text for helper in helpers if helper.crash and was_survived(helper)]


def _suspicion(rank: Rank) -> tuple[bool, float]:
    # An exception that is still unwinding began before anything that we have seen.
    return is_victim(rank), -math.inf if rank.unwinding else rank.left_at or math.inf


def _was_survived(family: Family, rank: Descendant) -> bool:
    """Whether a parent went on, and then failed for a reason of its own."""
    for pid in rank.probe.ancestors:
        parent, probe = family.descendants.get(pid, family.entry), family.probe_of(pid)
        if not probe or parent.claim:
            continue
        if probe.crash and not _is_about(rank, probe.crash, probe, parent):
            return True
        if not (probe.crash or parent.running or parent.was_cut_short):
            ended_on_purpose = rank.status == -signal.SIGTERM and not rank.crash
            if parent.status < 0 or ended_on_purpose:
                return True
    return False


def _is_about(rank: Descendant, crash: Crash, probe: ProbeLink, parent: Rank) -> bool:
    first, end = chains.trigger(crash), parent.left_at or math.inf
    by_hand = first.kind in _GENERIC and user_frames(first.frames[-1:])
    at_once = any(end - child.time < _AT_ONCE for child in probe.failed_children)
    if (about := chains.about_a_child(crash)) and (child := _subject(about, probe)):
        return about.kind != "CalledProcessError" or child.pid in rank.probe.lineage
    return bool(about or (by_hand and at_once))


def _subject(about: Crash, parent: ProbeLink) -> Reaped | None:
    """The child whose command the exception gives, or else the last to fail."""
    children = reversed(parent.failed_children)
    return max(children, key=lambda c: bool(c.command) and c.command in about.message, default=None)


def _failed_child(family: Family, parent: Rank) -> Descendant | None:
    """The Python that an exception such as CalledProcessError is about."""
    crash = parent.crash
    probe = next((probe for probe in parent.probes.values() if probe.crash is crash), None)
    about = crash and chains.about_a_child(crash)
    if not (about and probe and (child := _subject(about, probe))):
        return None
    # Behind a shell, the last Python stands for it if nothing came after.
    members = [
        member
        for member in family.descendants.values()
        if member.process.pid == child.pid
        or (
            child.pid in member.probe.ancestors and child.time - member.process.exited_at < _AT_ONCE
        )
    ]
    outermost = [m for m in members if not any(o.process.pid in m.probe.ancestors for o in members)]
    # A tool's bare exit code says less than the exception, which has its command.
    telling = (m for m in outermost[-1:] if m.crash or m.status < 0 or m.probe.is_assigned)
    return next(filter(has_failed, telling), None)
