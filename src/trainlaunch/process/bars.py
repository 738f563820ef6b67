"""Thins out the redraws of progress bars in a stream, for `log_bars`. It has no clock of its own.

A redraw is text that follows a carriage return, and that no newline ends. All else is kept.
"""

import math
import re

# How long a newline waits for the bytes that would show it to be part of a nested bar.
MOMENT = 0.25
# Anything longer is not a bar.
_LONGEST = 2**14

# tqdm draws a nested bar by going some rows down, and as many up again.
_NESTED = b"|".join(rb"\n{%d}\r[^\r\n]*\r?(?:\x1b\[A){%d}" % (rows, rows) for rows in range(1, 9))
_NESTED_SO_FAR = re.compile(rb"\n{1,8}(?:\r[^\r\n]{0,4096}(?:\r[\x1b\[A]{0,24})?)?\Z")
_PIECE = re.compile(rb"(?P<nested>%s)|\r[^\r\n]*|(?:[^\r\n]+(?:\r*\n)?)+|\n" % _NESTED)
_NOTHING_DRAWN = re.compile(rb"\n*\r(?P<spaces> *)\r?(?:\x1b\[A)*")


class BarThrottle:
    """Lets the latest redraw through once in `period`, and the last before a line or the end."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._due = -math.inf
        # The latest whole redraw, and the text after it, which may become a redraw or a line.
        self._latest = self._open = b""
        self._is_wiped = self._in_text = False
        self._undecided, self._decide_at = b"", math.inf

    @property
    def deadline(self) -> float:
        """When to call `feed`, even with nothing."""
        return min(self._decide_at, self._due if self._redraw() else math.inf)

    def feed(self, data: bytes, now: float, *, ended: bool = False) -> bytes:
        data, decide_at = self._undecided + data, min(self._decide_at, now + MOMENT)
        self._undecided, self._decide_at = b"", math.inf
        out: list[bytes] = []
        for piece in _PIECE.finditer(data):
            may_wait = not (ended or self._in_text or piece["nested"]) and now < decide_at
            if may_wait and _NESTED_SO_FAR.match(data, piece.start()):
                self._undecided = data[piece.start() :]
                self._decide_at = now + MOMENT if piece.start() else decide_at
                break
            out += self._take(piece[0], is_nested=bool(piece["nested"])), self._show(now)
        out.append(self._flush() if ended else self._show(now))
        return b"".join(out)

    def _take(self, piece: bytes, *, is_nested: bool) -> bytes:
        if is_nested or piece.startswith(b"\r"):
            self._close()
        self._open += piece
        if is_nested:
            self._close()
        is_text = not self._open.startswith(b"\r") or b"\n" in piece or len(self._open) > _LONGEST
        self._in_text = is_text and not is_nested and not piece.endswith(b"\n")
        if is_nested or not is_text:
            return b""
        # tqdm.write wipes the bars, writes, and draws them again. So that was not their last.
        if self._is_wiped:
            self._latest = b""
        return self._flush()

    def _close(self) -> None:
        if blank := _NOTHING_DRAWN.fullmatch(self._open):
            self._is_wiped |= bool(blank["spaces"])
        elif self._open:
            self._latest, self._is_wiped = self._open, False
        self._open = b""

    def _redraw(self) -> bytes:
        return self._open if self._open.strip() else self._latest

    def _show(self, now: float) -> bytes:
        if now < self._due or not (redraw := self._redraw()):
            return b""
        self._due, self._latest = now + self._period, b""
        if self._open.strip():
            self._open = b""
        return redraw

    def _flush(self) -> bytes:
        held, self._latest, self._open = self._latest + self._open, b"", b""
        return held
