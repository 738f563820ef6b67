"""What a check says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    what: str
    remedy: str = ""


def ok(what: str) -> Finding:
    return Finding("ok", what)


def warning(what: str, remedy: str) -> Finding:
    """Jobs run, but slower, or without a part that only some of them need."""
    return Finding("warning", what, remedy)


def error(what: str, remedy: str) -> Finding:
    """A job would break."""
    return Finding("error", what, remedy)
