"""Reads the script's lines for the event loop, which must not wait for a stalled disk."""

import linecache

from trainlaunch.background import briefly
from trainlaunch.diagnose.tracebacks import Frame

_asked: set[str] = set()


def line_at(frame: Frame) -> str:
    """The line is empty for as long as the disk has not answered."""
    file = frame.file
    if file not in _asked:
        _asked.add(file)
        briefly(lambda: linecache.getline(file, 1), "")
    return linecache.getline(file, frame.line) if file in linecache.cache else ""
