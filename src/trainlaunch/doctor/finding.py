"""What a check says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Diagnostic:
    level: Literal["ok", "warning", "error"]
    what: str
    remedy: str = ""


def ok(what: str) -> Diagnostic:
    return Diagnostic("ok", what)


def warning(what: str, remedy: str) -> Diagnostic:
    """Jobs run, but slower, or without a part that only some of them need."""
    return Diagnostic("warning", what, remedy)


def error(what: str, remedy: str) -> Diagnostic:
    """A job would break."""
    return Diagnostic("error", what, remedy)
