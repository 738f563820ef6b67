"""Wording that the text and the page share."""

import re

from trainlaunch.diagnose.verdict import Verdict

# Control characters but tab and newline, overrides of direction, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def signed_percent(share: float) -> str:
    return f"{share:+.0%}" if abs(share) > 0.005 else "0%"


def ending(verdict: Verdict | None) -> str:
    if verdict is None:
        return "unfinished"
    if verdict.completed:
        return "succeeded"
    if verdict.cause is None:
        return "stopped" if verdict.stop else "failed"
    return "hung" if verdict.cause.hung else "failed"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
