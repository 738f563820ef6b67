"""Copies children's output to our stdout and stderr, byte for byte, without tearing lines.

A `Relay` reads one pipe and writes to a `Sink`, which many relays share. Each relay has a thread
that blocks when the log is slow. That slows the child down, keeps our memory flat, and leaves the
event loop free for heartbeats and signals.
"""

import asyncio
import errno
import fcntl
import math
import os
import re
import select
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

_CHUNK = 2**16
# A relay remembers this many bytes, from which a failure is explained.
_TAIL = 2**16
# A writer may keep the others waiting for this long with an unfinished line. Each write of at least
# _BULK bytes renews that time, since the writer is then in the middle of one long line.
_PATIENCE = 1.0
_BULK = 4096
_LONGEST_POLL = 3600
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

# A newline is held back this long, in case the next bytes show that it is part of a nested bar.
MOMENT = 0.25
# A redraw with more bytes than this is not a progress bar.
_LONGEST_BAR = 2**14

# tqdm draws a nested bar by going some rows down, and as many up again.
_NESTED = b"|".join(rb"\n{%d}\r[^\r\n]*\r?(?:\x1b\[A){%d}" % (rows, rows) for rows in range(1, 9))
_NESTED_SO_FAR = re.compile(rb"\n{1,8}(?:\r[^\r\n]{0,4096}(?:\r[\x1b\[A]{0,24})?)?\Z")
_PIECE = re.compile(rb"(?P<nested>%s)|\r[^\r\n]*|(?:[^\r\n]+(?:\r*\n)?)+|\n" % _NESTED)
_NOTHING_DRAWN = re.compile(rb"\n*\r(?P<spaces> *)\r?(?:\x1b\[A)*")


class Sink:
    """A stream that several sources share. One that has begun a line gets time to finish it."""

    def __init__(self, fd: int) -> None:
        self.written = 0
        # The bytes that the stream has refused.
        self.dropped = 0
        # For each source that is writing, the bytes that the stream has not taken yet.
        self.waiting: dict[object, int] = {}
        self.relays: list[Relay] = []
        self.fd = fd
        self._turn = threading.Condition()
        self._queue: deque[object] = deque()
        # The source whose line is unfinished, and until when the others wait for it.
        self._open_line: object | None = None
        self._protected_until = 0.0

    def write(self, source: object, data: bytes, prefix: bytes = b"") -> None:
        self.waiting[source] = len(data)
        with self._turn:
            # Others are waiting, so finish the open line and queue up again with the rest.
            if self._open_line is source and self._queue and (end := data.rfind(b"\n") + 1):
                self._emit(source, data[:end], prefix)
                data = data[end:]
            if data:
                if self._open_line is not source:
                    self._await_turn(source)
                self._emit(source, data, prefix)
            if self._queue:
                self._turn.notify_all()
        del self.waiting[source]

    def retire(self, source: object) -> None:
        """Stop waiting for this source to finish its line, since its pipe has closed."""
        with self._turn:
            if self._open_line is source:
                self._protected_until = 0
                self._turn.notify_all()

    def _await_turn(self, source: object) -> None:
        self._queue.append(source)
        while True:
            if self._queue[0] is not source:
                self._turn.wait()
            elif self._open_line and (wait := self._protected_until - time.monotonic()) > 0:
                self._turn.wait(wait)
            else:
                break
        self._queue.popleft()
        if self._open_line:
            self._put(source, b"\n")
            self._open_line = None

    def _emit(self, source: object, data: bytes, prefix: bytes) -> None:
        continues = self._open_line is source
        if prefix:
            head = b"" if continues else prefix
            self._put(source, head + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:])
        else:
            self._put(source, data)
        last_line = data[data.rfind(b"\n") + 1 :]
        self._open_line = source if last_line else None
        # Nobody waits for a progress bar, which will be redrawn anyway.
        if last_line.startswith(b"\r"):
            self._protected_until = 0
        elif not continues or len(last_line) < len(data) or len(data) >= _BULK:
            self._protected_until = time.monotonic() + _PATIENCE

    def _put(self, source: object, data: bytes) -> None:
        rest = memoryview(data)
        # A closed or full log must not fail the job, so then the output is dropped.
        with suppress(OSError):
            while rest:
                try:
                    # Small pieces let `written` show that a slow reader is still making progress.
                    count = os.write(self.fd, rest[: select.PIPE_BUF])
                except BlockingIOError:
                    select.select([], [self.fd], [])
                else:
                    rest = rest[count:]
                    self.written += count
                    self.waiting[source] = max(0, self.waiting[source] - count)
        self.dropped += len(rest)


class BarThrottle:
    """Drops most redraws of progress bars from a stream, for the setting `log_bars`.

    A redraw is text that follows a carriage return and does not end in a newline. The latest redraw
    is let through once in each `period`, and so is the last one before a line of text or the end of
    the stream. All other output is kept. The caller supplies the time.
    """

    def __init__(self, period: float) -> None:
        self._period = period
        self._due = -math.inf
        # The latest complete redraw, and the bytes after it, which may become a redraw or a line.
        self._latest = self._open = b""
        self._is_wiped = self._in_text = False
        self._undecided, self._decide_at = b"", math.inf

    @property
    def deadline(self) -> float:
        """When `feed` must be called next, even if there is no new data."""
        return min(self._decide_at, self._due if self._redraw() else math.inf)

    def feed(self, data: bytes, now: float, *, ended: bool = False) -> bytes:
        """Take the next bytes of the stream, and return those that should be written now."""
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
        is_text = (
            not self._open.startswith(b"\r") or b"\n" in piece or len(self._open) > _LONGEST_BAR
        )
        self._in_text = is_text and not is_nested and not piece.endswith(b"\n")
        if is_nested or not is_text:
            return b""
        # `tqdm.write` wipes the bars, writes its line and draws them again, so the redraw before
        # the wipe was not their last.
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


class Relay:
    """Copies a pipe or a pseudo-terminal to a sink, and remembers the last of the output."""

    def __init__(
        self,
        pipe: int,
        sink: Sink,
        prefix: str = "",
        redact: Callable[[str], str] | None = None,
        log_bars: float | None = None,
    ) -> None:
        self.inode = os.fstat(pipe).st_ino
        self.drained = asyncio.Event()
        # The bytes read so far.
        self.total = 0
        self._pipe = pipe
        self._sink = sink
        self._diverted_to: str | None = None
        self._is_terminal = os.isatty(pipe)
        self._flowing, self._is_wanted = threading.Event(), True
        self._flowing.set()
        self._tail = bytearray()
        # For each of the latest reads, its time and the value of `total` after it.
        self._arrivals: deque[tuple[float, int]] = deque(maxlen=_TAIL // 64)
        # What `read_ahead` has taken from the pipe, and the relay's thread has yet to copy.
        self._ahead = b""
        self._reading = threading.Condition(threading.Lock())
        self._is_waiting = False
        self._loop = asyncio.get_running_loop()
        sink.relays.append(self)
        chunks = self._throttled(BarThrottle(log_bars)) if log_bars else self._chunks()
        chunks = _redacted_lines(chunks, redact) if redact else chunks
        threading.Thread(
            target=self._copy, args=(chunks, sink, prefix.encode()), daemon=True
        ).start()

    def divert(self, path: str | None) -> None:
        """From now on, append the output to this file instead of the sink."""
        self._diverted_to = path

    def hold(self) -> None:
        """Pass nothing on until `let_go`. The writer blocks once the pipe is full."""
        self._flowing.clear()

    def let_go(self, *, is_wanted: bool) -> None:
        """End a hold. If the output is not wanted, drop it, and all later output too."""
        if not self._flowing.is_set():
            self._is_wanted = is_wanted
            self._flowing.set()

    def tail(self, since: float = -math.inf) -> str:
        """The last of the output, or the part of that which arrived after the time `since`."""
        with self._reading:
            start = max((total for at, total in self._arrivals if at < since), default=0)
            size = min(self.total - start, _TAIL)
            text = self._tail[len(self._tail) - size :].decode(errors="replace")
        text = _ESCAPE.sub("", text) if self._is_terminal else text
        # A line whose start was cut off could begin with part of a secret, which would escape
        # redaction.
        return (text.partition("\n")[2] or text[1024:]) if size == _TAIL else text

    def read_ahead(self) -> None:
        """Empty the pipe now, so that `tail` is up to date even while a slow log blocks us."""
        with self._reading:
            # If our thread is waiting on the pipe, let it do the reading. It would not wake up for
            # data that we took first.
            if self._is_waiting and self._is_ready(0):
                self._reading.wait()
            if self._is_waiting:
                return
            # A terminal gives 4 KiB at a time, and does not tell how much more it has.
            enough = len(self._ahead) + (2 * _CHUNK if self._is_terminal else self._in_pipe())
            while len(self._ahead) < enough and self._is_ready(0) and (data := self._read()):
                self._ahead += data

    def resize(self) -> None:
        if self._is_terminal:
            copy_size(self._sink.fd, self._pipe)

    def unread(self) -> int:
        return len(self._ahead) + self._in_pipe()

    def _in_pipe(self) -> int:
        with suppress(OSError, ValueError):
            return int.from_bytes(
                fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)), sys.byteorder
            )
        return 0

    def _is_ready(self, timeout: float) -> bool:
        if self._pipe < 0:
            return False
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        wait = None if timeout == math.inf else 1000 * min(max(0, timeout), _LONGEST_POLL)
        return bool(poll.poll(wait))

    def _read(self) -> bytes:
        try:
            data = os.read(self._pipe, _CHUNK)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return b""  # A terminal reports its end with EIO.
        self.total += len(data)
        self._tail += data
        self._arrivals.append((time.monotonic(), self.total))
        if len(self._tail) > 4 * _TAIL:
            del self._tail[: -2 * _TAIL]
        return data

    def _next(self, deadline: float = math.inf) -> bytes:
        """The next chunk. It is empty at the end of the stream, or if the deadline passes first."""
        with self._reading:
            self._is_waiting = not self._ahead
        is_ready = not self._is_waiting or self._is_ready(deadline - time.monotonic())
        with self._reading:
            self._is_waiting = False
            self._reading.notify_all()
            if not is_ready:
                return b""
            data, self._ahead = self._ahead or self._read(), b""
            if not data:
                pipe, self._pipe = self._pipe, -1
                os.close(pipe)
            return data

    def _chunks(self) -> Iterator[bytes]:
        while self._pipe >= 0:
            yield self._next()

    def _throttled(self, throttle: BarThrottle) -> Iterator[bytes]:
        while self._pipe >= 0:
            data = self._next(throttle.deadline)
            yield throttle.feed(data, time.monotonic(), ended=self._pipe < 0)

    def _copy(self, chunks: Iterator[bytes], sink: Sink, prefix: bytes) -> None:
        file = None
        for data in filter(None, chunks):
            if not (self._flowing.wait() and self._is_wanted):
                continue
            # The file is opened in this thread, because its disk may be stalled.
            if self._diverted_to and not file:
                with suppress(OSError):
                    file = Sink(os.open(self._diverted_to, os.O_WRONLY | os.O_APPEND))
            (file or sink).write(self, data, prefix)
        if file:
            os.close(file.fd)
            sink.dropped += file.dropped
        sink.retire(self)
        sink.relays.remove(self)
        with suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(self.drained.set)


def copy_size(source: int, target: int) -> None:
    with suppress(OSError, ValueError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))


def _redacted_lines(chunks: Iterator[bytes], redact: Callable[[str], str]) -> Iterator[bytes]:
    """Redact whole lines, so that no secret is split between chunks. An empty chunk is the last."""
    rest = b""
    for data in chunks:
        rest += data
        end = rest.rfind(b"\n") + 1 if data and len(rest) < 16 * _CHUNK else len(rest)
        yield os.fsencode(redact(os.fsdecode(rest[:end])))
        rest = rest[end:]
