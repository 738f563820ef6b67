"""Stands in for the user's terminal, so that a rank's bars draw and we still see its output."""

import fcntl
import os
import struct
import termios
from collections.abc import Sequence
from contextlib import suppress


def open_terminal(like: int, window: Sequence[int]) -> tuple[int, int]:
    """Like `os.pipe`. It has the size of the terminal `like`, or else `window` (columns, rows)."""
    readable, writable = os.openpty()
    modes = termios.tcgetattr(writable)
    modes[1] &= ~termios.OPOST  # The real terminal turns LF into CRLF.
    termios.tcsetattr(writable, termios.TCSANOW, modes)
    columns, rows = window
    fcntl.ioctl(readable, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    copy_size(like, readable)
    return readable, writable


def copy_size(source: int, target: int) -> None:
    with suppress(OSError, ValueError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
