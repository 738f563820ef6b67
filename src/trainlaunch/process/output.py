"""Carries output to our stdout and stderr, byte for byte, without tearing lines.

Each pipe has a thread that blocks on a slow log. That slows the writer down, keeps our memory
flat, and leaves the event loop free for heartbeats and signals.
"""

import asyncio
import errno
import fcntl
import logging
import math
import os
import queue
import re
import select
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from trainlaunch.process.bars import BarThrottle
from trainlaunch.process.terminal import copy_size, open_terminal

_CHUNK = 2**16
_TAIL = 2**16
# How long a writer may keep others waiting with half a line, unless it writes in bulk.
_PATIENCE = 1.0
_BULK = 4096
# A log that takes nothing for this long no longer holds a restart or the verdict up.
_STALLED = 10.0
_MOMENT = 1.0
_INTERVAL = 0.002
_LONGEST_POLL = 3600
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Sink:
    """A stream that several sources share. Whoever has begun a line may finish it."""

    def __init__(self, fd: int) -> None:
        self.written = 0
        # Bytes that the stream refused, and by source those that it has not taken yet.
        self.dropped = 0
        self.waiting: dict[object, int] = {}
        self.relays: list[Relay] = []
        self.fd = fd
        self._turn = threading.Condition()
        self._queue: deque[object] = deque()
        self._open_line: object | None = None
        self._protected_until = 0.0

    def write(self, source: object, data: bytes, prefix: bytes = b"") -> None:
        self.waiting[source] = len(data)
        with self._turn:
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
        if last_line.startswith(b"\r"):  # A progress bar redraws itself anyway.
            self._protected_until = 0
        elif not continues or len(last_line) < len(data) or len(data) >= _BULK:
            self._protected_until = time.monotonic() + _PATIENCE

    def _put(self, source: object, data: bytes) -> None:
        rest = memoryview(data)
        # A closed or full log must not fail the job, so then the output is dropped.
        with suppress(OSError):
            while rest:
                try:
                    # In small pieces, so that a slow reader is seen to make headway.
                    count = os.write(self.fd, rest[: select.PIPE_BUF])
                except BlockingIOError:
                    select.select([], [self.fd], [])
                else:
                    rest = rest[count:]
                    self.written += count
                    self.waiting[source] = max(0, self.waiting[source] - count)
        self.dropped += len(rest)


class Relay:
    """Copies a pipe or a pseudo-terminal to a sink, and remembers the end of it."""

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
        # Bytes so far.
        self.total = 0
        self._pipe = pipe
        self._sink = sink
        self._diverted_to: str | None = None
        self._is_terminal = os.isatty(pipe)
        self._flowing, self._is_wanted = threading.Event(), True
        self._flowing.set()
        self._tail = bytearray()
        # When each of the latest reads was, and the bytes that had come by then.
        self._arrivals: deque[tuple[float, int]] = deque(maxlen=_TAIL // 64)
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
        """From now on, copy to the end of this file instead."""
        self._diverted_to = path

    def hold(self) -> None:
        """Pass nothing on until `let_go`. The writer blocks once the pipe is full."""
        self._flowing.clear()

    def let_go(self, *, is_wanted: bool) -> None:
        """End a hold. What is not wanted is dropped, with all that follows it."""
        if not self._flowing.is_set():
            self._is_wanted = is_wanted
            self._flowing.set()

    def tail(self, since: float = -math.inf) -> str:
        """The end of the output, as far as it has come since a time."""
        with self._reading:
            start = max((total for at, total in self._arrivals if at < since), default=0)
            size = min(self.total - start, _TAIL)
            text = self._tail[len(self._tail) - size :].decode(errors="replace")
        text = _ESCAPE.sub("", text) if self._is_terminal else text
        # Where the start was cut off, it might be the end of a secret.
        return (text.partition("\n")[2] or text[1024:]) if size == _TAIL else text

    def read_ahead(self) -> None:
        """Get the last words of a process that has ended, though a slow log is far from them."""
        with self._reading:
            # A thread that waits for the pipe would sleep through what we took, so let it read.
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
            return b""  # That is how a terminal ends.
        self.total += len(data)
        self._tail += data
        self._arrivals.append((time.monotonic(), self.total))
        if len(self._tail) > 4 * _TAIL:
            del self._tail[: -2 * _TAIL]
        return data

    def _next(self, deadline: float = math.inf) -> bytes:
        """Nothing at the end, or at the deadline."""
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
            if self._diverted_to and not file:  # It is opened here, as its disk may be stalled.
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


def _redacted_lines(chunks: Iterator[bytes], redact: Callable[[str], str]) -> Iterator[bytes]:
    """Whole lines, so that no secret is split. An empty chunk is the last."""
    rest = b""
    for data in chunks:
        rest += data
        end = rest.rfind(b"\n") + 1 if data and len(rest) < 16 * _CHUNK else len(rest)
        yield os.fsencode(redact(os.fsdecode(rest[:end])))
        rest = rest[end:]


class Console(logging.Handler):
    """Our two streams, and our own log, which goes to stderr and never blocks its caller."""

    def __init__(self, redact: Callable[[str], str] = str) -> None:
        super().__init__()
        _fill_closed_streams()
        self.stdout = Sink(1)
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(2)
        self.redact = redact
        # For the output of ranks: the setting, and which streams they get as terminals.
        self.log_bars: float | None = None
        self.terminals: tuple[int, ...] = ()
        self.window: tuple[int, ...] = (0, 0)
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._write_lines, daemon=True).start()
        log = logging.getLogger("trainlaunch")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False

    def connect(self, prefix: str, *, ours: bool) -> tuple[list[int], list[Relay]]:
        """Make a child's stdout and stderr: their descriptors, and their relays.

        The output of our own tools goes to stderr, and is redacted like our log.
        """
        terminals = () if ours else self.terminals
        redact, log_bars = (self.redact, None) if ours else (None, self.log_bars)
        # Two relays would swap the writes to one screen, and so garble its bars.
        merged = terminals == (1, 2)
        streams, relays = [], []
        for fd, sink in ((1, self.stderr if ours else self.stdout), (2, self.stderr)):
            is_terminal = fd in terminals and not (merged and fd == 1)
            readable, writable = open_terminal(fd, self.window) if is_terminal else os.pipe()
            relays.append(Relay(readable, sink, prefix, redact, log_bars))
            streams.append(writable)
            if is_terminal:  # Its two ends are different files, and the child holds this one.
                relays[-1].inode = os.fstat(writable).st_ino
        if merged:
            os.dup2(streams[1], streams[0], inheritable=False)
        return streams, relays

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        redact = str if getattr(record, "masked", False) else self.redact
        line = f"trainlaunch: {level}{redact(record.getMessage().rstrip())}\n"
        self._lines.put(line.encode(errors="backslashreplace"))

    def deliver(self, patience: float, out_of_time: Callable[[], bool] = bool) -> str:
        """Wait for all output, unless the log takes none for `patience`. Say what was lost."""
        self._await_delivery(max(patience, _STALLED), out_of_time)
        dropped = sum(sink.dropped for sink in {self.stdout, self.stderr})
        if not (lost := dropped + self._undelivered()):
            return ""
        why = "the log is closed or full" if dropped else "the log's reader did not take them"
        loss = f"{lost:,} bytes of output were lost: {why}."
        logging.getLogger("trainlaunch").error("%s", loss)
        self._await_delivery(_MOMENT, bool)
        return loss

    def _await_delivery(self, patience: float, out_of_time: Callable[[], bool]) -> None:
        start = since = time.monotonic()
        written = 0
        while self.stdout.relays or self.stderr.relays or self._lines.unfinished_tasks:
            now = time.monotonic()
            if written < (written := self.stdout.written + self.stderr.written):
                since = now
            # With nothing to deliver, we wait only for a writer that not even SIGKILL could end.
            stalled = now - since > (patience if self._undelivered() else _MOMENT)
            if stalled or (now - start > _MOMENT and out_of_time()):
                return
            time.sleep(_INTERVAL if now - start < _MOMENT else 50 * _INTERVAL)

    def _undelivered(self) -> int:
        count = sum(map(len, self._lines.queue.copy()))
        for sink in {self.stdout, self.stderr}:
            count += sum(sink.waiting.copy().values()) + sum(r.unread() for r in sink.relays.copy())
        return count

    async def drain(self, relays: list[Relay]) -> None:
        """Wait for relays whose writers are gone, for as long as the log keeps taking output."""
        pending = {asyncio.ensure_future(relay.drained.wait()) for relay in relays}
        written = -1
        while pending and written < self.stdout.written + self.stderr.written:
            written = self.stdout.written + self.stderr.written
            _, pending = await asyncio.wait(pending, timeout=_STALLED)

    def _write_lines(self) -> None:
        while True:
            self.stderr.write(self, self._lines.get())
            self._lines.task_done()


def _fill_closed_streams() -> None:
    """Else the next file that we open would become stdout."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
