"""Reads the errors of native libraries, and the last output of a rank that raised no exception.

`native_table.py` says whether an error means a broken device, a failure of another rank, or
neither. Only a library's own messages are looked up there, never text that the script wrote.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trainlaunch.diagnose.native_table import (
    LOG_HEADS,
    OPENINGS,
    ROWS,
    TRANSPORT,
    TRANSPORT_OPENINGS,
    ErrorRow,
    OwnFault,
)
from trainlaunch.diagnose.native_table import Complaint as Complaint
from trainlaunch.diagnose.tracebacks import Crash, is_wait

_LINES = 40
# An error this close to the end is shown beside the last line.
_NEAR = 5
_PYTHON_DUMP = re.compile(r"(?m)^Fatal Python error: .*")
_CRASH_NOTICE = re.compile(r"Fatal Python error: (Aborted|Segmentation fault|Bus error)")
_UNCAUGHT = "terminate called after throwing"
# Hints, warnings, progress bars and Gloo's greeting may follow the message that matters.
_AFTERTHOUGHT = re.compile(
    r"(?i)\s*$|(set the environment variable|see|try|for more|(re-?)?run with|hint:|note:) "
    r"|(\[rank\d+\]: ?)?\[W\d*[ :]|\S+:\d+: \w*Warning: |\s+warnings\.warn\(|.*\d+%\|"
    r"|\[Gloo\] Rank \d+ is connected to "
)
# torch adds C++ frames to a native error, and hints that are the same for every error.
_FRAMES_AND_HINTS = re.compile(
    r"(?m)^(\[(default|rank)\d+\]: ?)*(frame #\d+: |Exception raised from |C\+\+ CapturedTraceback:"
    r"|#\d+ .* from \S+:\d+$|<omitting python frames>|CUDA kernel errors might be asynchronously"
    r"|For debugging consider passing CUDA_|Compile with `?TORCH_USE_CUDA_DSA|Search for `cudaError"
    r"|Device-side assertions were explicitly omitted|terminate called recursively"
    r"|\*\*\* Check failure stack trace| +@ +0x[0-9a-f]+ ).*\n?"
)
# NCCL's errors take up to four lines, and the last says most.
_NCCL_BREAK = re.compile(
    r" ?\n(\[rank\d+\]: )?(?=nccl[A-Z]\w+: |Last error:)|(?<=Last error:)\n(\[rank\d+\]: )?"
)
_BEFORE_WHAT = re.compile(rf"{_UNCAUGHT}.*\n +(?=what\(\):)")
_MARKED_ERROR = re.compile(r"\b(ERROR|FATAL|CRITICAL)\b|(?i:error|fatal):")
_ERROR = re.compile(
    rf"{_MARKED_ERROR.pattern}|(?i:\b(could not|cannot|failed|invalid|not found)\b)"
)
# Rich draws a box around its messages.
_BOX = re.compile(r"(?m)^[╭╰].*|^│ *|(?<! ) *│$")

# Native code raises these types. Their modules differ between releases.
_NATIVE_TYPE = r"(RuntimeError|AcceleratorError|OutOfMemoryError|CudaError|XlaRuntimeError)"
_TRANSPORT_TYPE = re.compile(
    r"(torch[\w.]*\.|)Dist(Backend|Network|Store)?Error|mpi4py\.MPI\.Exception"
)
# A line may begin with an unfinished progress bar, and with labels of torchrun, torch or mpirun.
_LABELS = (
    r"(.{0,300}(it/s|s/it)[^\]]{0,200}\])?(\[(default\d+|rank\d+|\d+,\d+)\](<std...>)?: ?){0,3}"
)
_THROWN = rf"(\s*what\(\): +|([\w.]+\.)?{_NATIVE_TYPE}: )"
_OPENING = re.compile(rf"{_LABELS}{_THROWN}?({'|'.join(OPENINGS.values())})")
_TRANSPORT_OPENING = re.compile(rf"{_LABELS}{_THROWN}?({'|'.join(TRANSPORT_OPENINGS.values())})")
_LOG_HEAD = re.compile(rf"{_LABELS}({'|'.join(LOG_HEADS.values())})")
_PRINTED_ERROR = re.compile(rf"{_LABELS}({_THROWN}|(?=torch\.distributed\.Dist))")
_WATCHDOG_PREAMBLE = re.compile(r".*watchdog thread terminated with exception: ")
_WATCHDOG = re.compile(r"WorkNCCL\(SeqNum=\d+, OpType=_?(\w+)")

# A dying process prints such lines, so they do not show that the script went on working.
_PART_OF_THE_END = re.compile(
    rf"(?!.*\d%\|){_LABELS}(\s|$|\*|Traceback |During handling|The above exception"
    r"|[\w.]*(Error|Exception)\b|terminate called|Fatal Python error|(Current t|T)hread 0x"
    r"|Extension modules|wandb: |.* NCCL INFO )"
)
_LAUNCHERS_REPORT = re.compile(r"(?m)^[WE]\d{4} .{0,200}torch/distributed/elastic/")
_LOG_LINES = 500
# After more of its own lines than this, the script has outlived what a library logged.
_MOST_LINES_SINCE = 5


@dataclass(frozen=True)
class NativeError:
    """A native message, and its row of the table."""

    row: ErrorRow
    # This is the line that matched, without its time and labels.
    line: str
    from_log: bool = False
    # NCCL's log gives CUDA's index of the current device.
    gpu: int | None = None

    @property
    def complaint(self) -> Complaint | None:
        return self.row.kind if isinstance(self.row.kind, Complaint) else None

    @property
    def is_broken(self) -> bool:
        return self.row.kind is OwnFault.BROKEN


def read_words(message: str) -> NativeError | None:
    """Look up text of unknown origin, such as the last output of a process that aborted."""
    lines = message.splitlines()
    start = next((n for n, line in enumerate(lines) if _OPENING.match(line)), len(lines))
    native = "\n".join(lines[start:])
    return _read(native, of_transport=bool(_TRANSPORT_OPENING.match(native)))


def read_crash(crash: Crash) -> NativeError | None:
    name = f"{crash.module}.{crash.kind}" if crash.module else crash.kind
    plain = name in ("RuntimeError", "builtins.RuntimeError")
    in_transport = any(map(is_wait, crash.frames[-1:]))
    if _TRANSPORT_TYPE.fullmatch(name) or (plain and in_transport):
        return _read(crash.message, of_transport=True)
    # Native code has no frame: the error of `work.wait()` seems to come from the script's line.
    if has_native_type(crash) and _OPENING.match(crash.message):
        return read_words(crash.message)
    return None


def has_native_type(crash: Crash) -> bool:
    kind = crash.kind.rpartition(".")[2]
    return bool(re.fullmatch(_NATIVE_TYPE, kind) or _TRANSPORT_TYPE.fullmatch(kind))


def read_logs(streams: Iterable[str], *, warnings_too: bool) -> list[NativeError]:
    """Give the errors that libraries logged last, in the table's order.

    Warnings count only if asked for, because healthy jobs log most of them too.
    """
    errors = []
    for line in (line for stream in streams for line in _last_native_lines(stream)):
        head = _LOG_HEAD.match(line)
        found = _read(line, of_transport=True)
        if found and (found.row.fatal or (warnings_too and head)):
            gpu = int(head["gpu"]) if head and head["gpu"] else None
            errors.append(NativeError(found.row, found.line, True, gpu))
    return sorted(errors, key=lambda error: ROWS.index(error.row))


def ends_in_log(words: str) -> bool:
    """True if a process's last words are empty or from a library's log, and so not the script's."""
    return not words or bool(_LOG_HEAD.match(words))


def complaint_in(message: str) -> Complaint | None:
    error = read_words(message)
    return error.complaint if error else None


def complaint_of(crash: Crash) -> Complaint | None:
    if crash.refusal:
        return Complaint.MISMATCH
    error = read_crash(crash)
    return error.complaint if error else None


def timed_out_operation(message: str) -> str:
    """Name the collective for which NCCL's watchdog aborted a rank."""
    return "".join(_WATCHDOG.findall(message)[:1]).lower()


def without_frames(text: str) -> str:
    """Remove C++ frames and general hints from a native error, and put NCCL's on one line."""
    return _NCCL_BREAK.sub(" ", _FRAMES_AND_HINTS.sub("", text))


def python_dump(stderr: str) -> str:
    """Give faulthandler's dump, if the output ends in one."""
    starts = [found.start() for found in _PYTHON_DUMP.finditer(stderr)]
    if not starts:
        return ""
    dump = stderr[starts[-1] :].strip()
    last = dump.splitlines()[-1]
    ends_there = last.startswith(("Extension modules:", "  File ", "  <", "  ..."))
    return dump if ends_there else ""


def dying_words(stderr: str) -> str:
    """Give Python's fatal error, else an uncaught C++ exception, else the last line."""
    dump = python_dump(stderr)
    if dump and not _CRASH_NOTICE.match(dump):
        return dump.partition("\n")[0]
    before = without_frames(stderr.rstrip().removesuffix(dump))
    _, uncaught, rest = before.rpartition(_UNCAUGHT)
    return (uncaught + rest).strip() if uncaught else "".join(before.strip().splitlines()[-1:])


def telling_lines(stderr: str, stdout: str = "") -> tuple[str, str]:
    """Give an error that a program printed shortly before its last line, and that last line."""
    on_stderr = _telling(stderr, _ERROR)
    on_stdout = _telling(stdout, _MARKED_ERROR)
    if _ERROR.search("".join(on_stderr)) or not any(on_stdout):
        return on_stderr
    return (
        on_stdout if _MARKED_ERROR.search("".join(on_stdout)) or not any(on_stderr) else on_stderr
    )


def without_afterthoughts(message: str) -> str:
    first, *lines = without_frames(message).split("\n")
    while lines and _AFTERTHOUGHT.match(lines[-1]):
        lines.pop()
    return "\n".join((first, *lines))


def _read(message: str, *, of_transport: bool) -> NativeError | None:
    message = without_frames(message)
    for row in ROWS:
        if (of_transport or row.library != TRANSPORT) and (hit := re.search(row.pattern, message)):
            line = message[message.rfind("\n", 0, hit.start()) + 1 :].partition("\n")[0]
            for preamble in (_LOG_HEAD, _PRINTED_ERROR, _WATCHDOG_PREAMBLE):
                line = line[found.end() :] if (found := preamble.match(line)) else line
            return NativeError(row, line.strip())
    return None


def _last_native_lines(output: str) -> Iterator[str]:
    """Give the libraries' lines near the end of the output, oldest first."""
    lines = without_frames(_LAUNCHERS_REPORT.split(output)[0]).splitlines()[-_LOG_LINES:]
    native, own = [], 0
    for line in reversed(lines):
        if _LOG_HEAD.match(line) or (_PRINTED_ERROR.match(line) and _OPENING.match(line)):
            native.append(line)
        elif not _PART_OF_THE_END.match(line) and (own := own + 1) > _MOST_LINES_SINCE:
            break
    return reversed(native)


def _telling(output: str, pattern: re.Pattern[str]) -> tuple[str, str]:
    output = _BEFORE_WHAT.sub("", without_frames(output))
    lines = _BOX.sub("", output).splitlines()[-_LINES:]
    said = [line for line in lines if not _AFTERTHOUGHT.match(line)]
    if not said:
        return "", ""
    # In a message of several lines, the indented ones are only details.
    in_details = said[-1][:1].isspace()
    points = [line.strip() for line in said if not (in_details and line[:1].isspace())] or said
    errors = [line for line in points[-_NEAR:] if pattern.search(line)]
    error, last = "".join(errors[-1:]), points[-1].strip()
    if error and in_details:
        return error, ""
    return "" if error == last else error, last
