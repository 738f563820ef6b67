"""Turns what is known of one failure into a Cause."""

import re
import signal
import traceback
from dataclasses import dataclass

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.tracebacks import Crash, dumped_stack, last_traceback, place
from trainlaunch.errors import JobError

TIMED_OUT = "timed out|(operation|socket|wait) timeout"
_TRANSPORT = re.compile(
    r"(?i)gloo|nccl|c10d|monitored ?barrier|Dist\w*Error|TCPStore|\bMPI[_.]|\bpmix|"
    r"xla.*coordinat|CoordinationService"
)
_LOST_PEER = re.compile(
    r"(?i)connection (was likely )?(closed|reset|refused)|broken pipe|remote process exit|"
    rf"socket (closed|unexpectedly closed)|Read error|failed to recv|{TIMED_OUT}|"
    r"communicator was aborted|ncclRemoteError|connectFullMesh failed|no route to host|"
    r"failed to pass monitoredBarrier|received errors while waiting"
)
_MISMATCH = re.compile("check_order: ranks disagree|gloo::EnforceNotMet")
_REPEATS = re.compile(r"(Syntax|Indentation|Tab|Import|ModuleNotFound)Error")
# argparse and click, which exit with 2; then transformers and Hydra.
_USAGE_ERROR = re.compile(r"(?ms)^[Uu]sage: .*^(\S+( \S+)*: error|Error): ")
_BAD_ARGUMENTS = re.compile(
    r"not used by the HfArgumentParser|Could not override '|hydra\.cc/docs/.*override_grammar"
)
_FAULTS = {signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_DEVICE_MEMORY = re.compile(r"CUDA out of memory|CUDA error: out of memory|OutOfMemoryError")
_LAST_LINES = 40


@dataclass(frozen=True)
class Remains:
    host: str
    rank: int
    code_folder: str
    # The exit code, or minus the signal.
    status: int
    # From the probe: the uncaught exception, and faulthandler's dump.
    crash: Crash | None = None
    fault: str = ""
    stdout: str = ""
    stderr: str = ""
    # Whether the cgroup counted an out-of-memory kill. None where it cannot be read.
    oom_killed: bool | None = None
    script_reason: str = ""


def exit_code(status: int) -> int:
    return 128 - status if status < 0 else status


def ending(status: int) -> str:
    if status < 0:
        return f"was killed by {_signal_name(-status)}"
    if 128 < status < 128 + signal.SIGRTMIN:
        return f"exited with code {status} (a shell's way to report {_signal_name(status - 128)})"
    return f"exited with code {status}"


def explain(remains: Remains) -> Cause:
    status = remains.status
    crash = remains.crash if status == 1 or status < 0 else None
    if not crash and status == 1 and not remains.fault:
        crash = _final_traceback(remains.stderr)

    if crash:
        # A data loader and multiprocessing both quote their worker's traceback in their own.
        inner = last_traceback(crash.message) or crash
        headline = f"{inner.kind}: {inner.message}".strip().removesuffix(":")
        frames, trace, complaints = (*crash.frames, *inner.frames), crash.text, [headline]
    else:
        headline = f"The script {ending(status)}"
        frames, trace = dumped_stack(remains.fault), remains.fault
        complaints = remains.stderr.splitlines()[-_LAST_LINES:]
        said = _last_line(remains.stderr) or (_last_line(remains.stdout) if status > 0 else "")
        if fatal := _fatal_error(remains.stderr):
            headline += f". {fatal}"
        elif said and status not in (-signal.SIGKILL, -signal.SIGSEGV):
            headline += f". Its last line: {said}"

    killed = exit_code(status) == 128 + signal.SIGKILL
    if remains.oom_killed and (killed or re.search("signal:? (Killed|SIGKILL)", headline)):
        headline = f"Out of memory: the kernel killed a process. {headline}"
    stderr = remains.stderr[-8000:]
    repeats = (
        status in (126, 127)
        or (status == 2 and _USAGE_ERROR.search(stderr))
        or _BAD_ARGUMENTS.search(f"{headline}\n{stderr}")
    )
    echo = exit_code(status) - 128 not in _FAULTS and any(map(is_echo, complaints))
    return Cause(
        headline=headline,
        host=remains.host,
        rank=remains.rank,
        place=place(frames, remains.code_folder),
        advice=_advice(headline, killed, remains),
        detail=_detail(trace, remains),
        script_reason=remains.script_reason,
        exit_code=exit_code(status),
        echo=echo,
        retry=not (repeats or (crash and _REPEATS.fullmatch(crash.kind))),
    )


def explain_engine(
    runner: str, host: str, status: int, output: str, *, ranks_were_running: bool
) -> Cause:
    crash = last_traceback(output)
    said = f"{crash.kind}: {crash.message}" if crash else _complaint(output)
    return Cause(
        f"The {runner} launcher {ending(status)}. {said}".strip(),
        host,
        detail=output,
        exit_code=exit_code(status) or 1,
        echo=ranks_were_running or (is_echo(output) and "EADDRINUSE" not in output),
        retry=True,
    )


def cause_of_error(error: BaseException, host: str) -> Cause:
    if isinstance(error, JobError):
        return Cause(str(error), host)
    return Cause(
        f"A bug in trainlaunch: {type(error).__name__}: {error}",
        host,
        advice="Please report it, with this traceback.",
        detail="".join(traceback.format_exception(error)),
    )


def is_echo(text: str) -> bool:
    return bool(_MISMATCH.search(text) or (_TRANSPORT.search(text) and _LOST_PEER.search(text)))


def _final_traceback(stderr: str) -> Crash | None:
    """An exception that much output follows was handled, and is not the cause."""
    crash = last_traceback(stderr)
    if crash and "ChildFailedError" in stderr:
        return Crash(crash.kind, crash.message.partition("\n")[0], crash.frames, crash.text)
    return crash if crash and crash.message.count("\n") < 10 else None


def _advice(headline: str, killed: bool, remains: Remains) -> str:
    less_memory = "Lower the batch size or the data-loader workers, or choose a larger instance."
    if headline.startswith("Out of memory"):
        return f"The container's memory cgroup confirms it. {less_memory}"
    if killed:
        check = "could not be read" if remains.oom_killed is None else "counted no such kill"
        return f"Out of memory is the likely cause, though the cgroup {check}."
    if _DEVICE_MEMORY.search(headline):
        return "The GPU is out of memory. Lower the batch size, or shard the model."
    if "<no Python frame>" in remains.fault and 'File "' not in remains.fault:
        return (
            "The script had ended, and Python was shutting down. A thread may still have been at "
            "work: join your threads, and wait for asynchronous collectives, before the end."
        )
    return ""


def _detail(trace: str, remains: Remains) -> str:
    parts = [trace.strip()]
    for stream, output in (("stderr", remains.stderr), ("stdout", remains.stdout)):
        # The traceback stands above already.
        output = output.replace(trace, "") if trace else output
        if lines := "\n".join(output.splitlines()[-_LAST_LINES:]).strip():
            parts.append(f"Last {stream} of rank {remains.rank}:\n{lines[-8000:]}")
    return "\n\n".join(filter(None, parts))


def _complaint(output: str) -> str:
    """mpirun says what is wrong first, mostly in a box, and then goes on at length."""
    found = re.search(r"(?ms)^-{20,}\n(.+?)\n(?:-{20,}|\n(?! ))|^(mpirun: [^\n]+)", output)
    return " ".join((found[1] or found[2]).split()) if found else _last_line(output)


def _fatal_error(stderr: str) -> str:
    """Python's own dump starts with what went wrong, and ends with a list of modules."""
    ends_in_dump = _last_line(stderr).startswith("Extension modules:")
    return "".join(re.findall(r"(?m)^Fatal Python error: .+", stderr)[-1:]) if ends_in_dump else ""


def _last_line(output: str) -> str:
    return "".join(output.strip().splitlines()[-1:]).strip()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
