"""Reads the script's lines for the event loop, which must not wait for a stalled disk."""

import linecache

from trainlaunch.background import briefly
from trainlaunch.diagnose.tracebacks import Frame

_asked: set[str] = set()


def lines_of(file: str) -> list[str]:
    """The list is empty for as long as the disk has not answered."""
    if file not in _asked:
        _asked.add(file)
        briefly(lambda: linecache.getline(file, 1), "")
    return linecache.getlines(file) if file in linecache.cache else []


def line_at(frame: Frame) -> str:
    return "".join(lines_of(frame.file)[frame.line - 1 : frame.line])
