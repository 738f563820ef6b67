"""Thins out the redraws of progress bars in a stream, for `log_bars`. It has no clock of its own.

A redraw is text that follows a carriage return or backspaces. It is dropped only when a later one
on the same row has replaced it. Text that a newline ends is a line, and always stays.
"""

import math
import re
from dataclasses import dataclass
from itertools import takewhile

# How long the next bytes are awaited, where they decide what the last ones were.
MOMENT = 0.25
# Anything longer is not a bar.
_LONGEST = 2**14
_MOST_HELD = 256
_UP = b"\x1b[A"

ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TOKEN = re.compile(rb"\n|[\r\x08]+|[^\r\x08\n]+")
_LINE_END = re.compile(rb"\r*\n")
# tqdm draws a nested bar by going down to its row, and up again.
_NESTED = re.compile(rb"(\n{1,32})\r[^\r\n]*?\r?((?:\x1b\[A)+)")
_NESTED_SO_FAR = re.compile(rb"\n{1,32}(?:\r[^\r\n]*(?:\r[\x1b\[A]*)?)?\Z")
# What differs between two redraws of one bar: numbers, padding and the bar itself.
_MOVING = re.compile(r"[\d\s#=>.\-\x80-\U0010ffff]")


@dataclass(frozen=True)
class _Piece:
    data: bytes
    # How far below the cursor it is drawn. None for ordinary text.
    row: int | None = None
    # It only wipes its row.
    is_blank: bool = False


class Thinner:
    """Lets redraws through once in `period`, and the last ones before a line or the end."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._due = self._now = self._heard = -math.inf
        self._out: list[bytes] = []
        self._undecided = b""
        # The redraw that is being written, if none of it is out yet, and when it began.
        self._open = b""
        self._opened = 0.0
        # The latest redraw of each row, and the text that waits behind them.
        self._held: list[_Piece] = []
        self._text_due = math.inf
        self._in_text = False

    @property
    def deadline(self) -> float:
        """When to call `feed`, even with nothing."""
        if self._undecided:
            return self._heard + MOMENT
        return min(self._text_due, self._redraws_due)

    def feed(self, data: bytes, now: float, *, ended: bool = False) -> bytes:
        self._now = now
        self._heard = now if data else self._heard
        if self._is_ordinary(data):
            self._in_text = not data.endswith(b"\n")
            return data
        self._split(self._undecided + data, settled=ended or now >= self._heard + MOMENT)
        if ended:
            self._end_line(b"")
            self._release()
        elif not self._undecided and now >= self._redraws_due:
            self._close()
            self._show()
        if now >= self._text_due:
            if _visible(self._open).strip():
                self._drop(0)
            self._release()
        out, self._out = b"".join(self._out), []
        return out

    @property
    def _redraws_due(self) -> float:
        if self._open:  # It may yet turn out to be a line.
            return max(self._due, self._opened + MOMENT)
        return self._due if self._held else math.inf

    def _is_ordinary(self, data: bytes) -> bool:
        busy = self._undecided or self._open or self._held or b"\r" in data or b"\b" in data
        return not busy and bool(data.strip(b"\n")) and not data.endswith(b"\n\n")

    def _split(self, data: bytes, settled: bool) -> None:
        at = 0
        while token := _TOKEN.match(data, at):
            found = token[0]
            may_wait = not settled and len(data) - at < _LONGEST
            if self._in_text and (token := _LINE_END.match(data, at)):
                found = token[0]
                self._text(found)
            elif found == b"\n":
                nested = _NESTED.match(data, at)
                if nested and len(nested[1]) == nested[2].count(_UP):
                    found = nested[0]
                    self._close()
                    self._redraw(found, len(nested[1]))
                elif may_wait and _NESTED_SO_FAR.match(data, at):
                    break
                else:
                    self._end_line(found)
            elif found[0] in b"\r\b":
                if may_wait and at + len(found) == len(data):
                    break
                self._go_back(found)
            elif self._open and len(self._open) + len(found) < _LONGEST:
                self._open += found
            else:
                self._text(self._take_open() + found)
            at += len(found)
        self._undecided = data[at:]

    def _go_back(self, codes: bytes) -> None:
        if b"\r" not in codes and len(codes) < len(_visible(self._open)):
            self._text(self._take_open())  # Some of it stays in view.
        self._close()
        self._open, self._opened, self._in_text = codes, self._now, False

    def _take_open(self) -> bytes:
        data, self._open = self._open, b""
        return data

    def _close(self) -> None:
        if data := self._take_open():
            self._redraw(data, 0)

    def _redraw(self, data: bytes, row: int) -> None:
        is_blank = not _visible(data).strip()
        self._drop(row, only_blanks=is_blank)
        self._held.append(_Piece(data, row, is_blank))
        if self._now >= self._due and not is_blank:
            self._show()

    def _drop(self, row: int, *, only_blanks: bool = False) -> None:
        self._held = [p for p in self._held if p.row != row or (only_blanks and not p.is_blank)]
        # Text goes on once no redraw is left before it.
        free = takewhile(lambda piece: piece.row is None or piece.is_blank, self._held)
        if ends := [index + 1 for index, piece in enumerate(free) if piece.row is None]:
            self._release(ends[-1])

    def _end_line(self, end: bytes) -> None:
        line = self._take_open()
        # It is either the bar's last redraw, or other text after that one.
        if line and any(p.row == 0 and _look_alike(p.data, line) for p in self._held):
            self._drop(0)
        self._text(line + end)

    def _text(self, data: bytes) -> None:
        self._in_text = not data.endswith(b"\n")
        last = {p.row: p for p in self._held if p.row is not None}
        self._held.append(_Piece(data))
        # tqdm.write wipes the bars, writes, and draws them again. Then these were not the last.
        wiped = last and all(piece.is_blank for piece in last.values())
        if wiped and len(self._held) < _MOST_HELD:
            self._text_due = min(self._text_due, self._now + MOMENT)
        else:
            self._release()

    def _show(self) -> None:
        self._release()
        self._due = self._now + self._period

    def _release(self, count: int | None = None) -> None:
        self._out += (piece.data for piece in self._held[:count])
        del self._held[:count]
        if all(piece.row is not None for piece in self._held):
            self._text_due = math.inf


def _visible(data: bytes) -> str:
    return ESCAPE.sub("", data.decode(errors="replace")).strip("\r\b\n")


def _look_alike(one: bytes, other: bytes) -> bool:
    first, second = _visible(one).strip(), _visible(other).strip()
    return bool(first and second) and _MOVING.sub("", first) == _MOVING.sub("", second)
