"""The failures that a coordinator finds by itself."""

from collections.abc import Sequence

from trainlaunch.coordinator.course import Course
from trainlaunch.coordinator.events import Ending, LinkEnded
from trainlaunch.coordinator.terms import Terms
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.wording import name_hosts

_NETWORK_ADVICE = (
    "Look in that host's log, and check that the security group or firewall lets the hosts reach "
    "each other."
)


def never_joined(hosts: Sequence[str], terms: Terms) -> Cause:
    timeout = terms.settings.join_timeout
    headline = f"{name_hosts(hosts)} did not join the job within join_timeout ({timeout:g} s)."
    return Cause(headline, hosts[0], advice=_NETWORK_ADVICE)


def lost_host(end: LinkEnded, terms: Terms) -> Cause:
    timeout = terms.settings.host_timeout
    host, how = end.host, end.how
    if how in (Ending.CLOSED, Ending.SILENT) and _was_given_up(end, timeout):
        host, how = terms.host, Ending.SILENT
    why = {
        Ending.GOODBYE: "it left before the job's end",
        Ending.CLOSED: "its supervisor ended without a word",
        Ending.SILENT: f"it was silent for longer than host_timeout ({timeout:g} s)",
        Ending.GARBLED: "it sent a malformed or oversized message",
    }[how]
    return Cause(f"Lost the host {host}: {why}.", host, advice=_NETWORK_ADVICE)


def _was_given_up(end: LinkEnded, timeout: float) -> bool:
    """A host that was frozen wakes up to a closed link. The fault is its own, not the peer's."""
    return end.own_silence > timeout


def withdrawn(host: str) -> Cause:
    return Cause(f"{host} ended its launch before it heard that the ranks form one world.", host)


def other_course(host: str, theirs: Course, ours: Course) -> Cause:
    def stages(course: Course) -> str:
        return ", ".join(outline.stage for outline in course)

    what = f"({stages(theirs)}) than the leader ({stages(ours)})"
    if stages(theirs) == stages(ours):
        what = "than the leader, with another runner"
    advice = "Give all hosts that train together the same settings and the same kind of machine."
    return Cause(f"{host} has planned other launches {what}.", host, advice=advice)
