"""Turns what is known of one failure into a Cause."""

import re
import signal
import traceback
from dataclasses import dataclass, replace

from trainlaunch.diagnose import chains
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.last_words import (
    dying_words,
    python_dump,
    telling_lines,
    without_afterthoughts,
)
from trainlaunch.diagnose.native import Complaint, complaint_in, complaint_of
from trainlaunch.diagnose.tracebacks import Crash, dumped_stack, last_traceback, place
from trainlaunch.errors import JobError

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
class ExitEvidence:
    host: str
    rank: int
    code_folder: str
    # The exit code, or minus the signal.
    status: int
    # From the probe: the exception that it ended on, and faulthandler's dump.
    crash: Crash | None = None
    fault: str = ""
    # The probe saw the script end without an exception.
    left_by_exit: bool = False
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


def explain(remains: ExitEvidence) -> Cause:
    status = remains.status
    # A script that turns faulthandler on itself has the dump in its own stderr.
    fault = remains.fault or (python_dump(remains.stderr) if exit_code(status) > 128 else "")
    crash = remains.crash
    if not crash and status == 1 and not fault:
        crash = _final_traceback(remains)

    if crash:
        (headline, frames), trace = chains.summarize(crash), crash.text
        complaint = complaint_of(chains.trigger(crash))
    else:
        said, complaint = _last_words(remains)
        headline = f"The script {ending(status)}{said}"
        frames, trace = dumped_stack(fault), fault

    killed = exit_code(status) == 128 + signal.SIGKILL
    if remains.oom_killed and (killed or re.search("signal:? (Killed|SIGKILL)", headline)):
        headline = f"Out of memory: the kernel killed a process. {headline}"
    stderr = remains.stderr[-8000:]
    repeats = (
        status in (126, 127)
        or (status == 2 and _USAGE_ERROR.search(stderr))
        or _BAD_ARGUMENTS.search(f"{headline}\n{stderr}")
    )
    return Cause(
        headline=headline,
        host=remains.host,
        rank=remains.rank,
        place=place(frames, remains.code_folder),
        advice=_advice(headline, killed, remains.oom_killed, fault),
        detail=_detail(trace, remains),
        script_reason=remains.script_reason,
        exit_code=exit_code(status),
        is_secondary=complaint is not None,
        timed_out=complaint is Complaint.TIMEOUT,
        gave_up=not crash and exit_code(status) <= 128,
        retry=not (repeats or (crash and _REPEATS.fullmatch(crash.kind))),
    )


def explain_engine(
    runner: str, host: str, status: int, output: str, *, ranks_were_running: bool
) -> Cause:
    crash = last_traceback(output)
    said = f"{crash.kind}: {crash.message}" if crash else _mpirun_message(output)
    complaint = complaint_of(chains.trigger(crash)) if crash else complaint_in(output)
    return Cause(
        f"The {runner} launcher {ending(status)}. {said}".strip(),
        host,
        detail=output,
        exit_code=exit_code(status) or 1,
        is_secondary=ranks_were_running or (complaint is not None and "EADDRINUSE" not in output),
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


def _last_words(remains: ExitEvidence) -> tuple[str, Complaint | None]:
    """What to add to the headline, and whether it only blames a peer."""
    number = exit_code(remains.status) - 128
    if remains.status in (-signal.SIGKILL, -signal.SIGSEGV):
        return "", None
    if remains.status < 0 or number == signal.SIGABRT:
        words = dying_words(remains.stderr)
        line = "".join(re.findall(r"what\(\): +(.+)", words)[:1] or words.splitlines()[:1])
        label = "Its last line: " if line == words and not line.startswith("Fatal Python") else ""
        complaint = None if number in _FAULTS else complaint_in(words)
        return f". {label}{line}" if line else "", complaint
    error, last = telling_lines(remains.stderr, remains.stdout)
    said = (f". It said: {error}" if error else "") + (f". Its last line: {last}" if last else "")
    return said.replace(".. ", ". "), None if number in _FAULTS else complaint_in(last or error)


def _final_traceback(remains: ExitEvidence) -> Crash | None:
    """An exception that other output follows was handled, and is not the cause."""
    stderr = remains.stderr
    crash = last_traceback(stderr)
    if not crash:
        return None
    if "ChildFailedError" in stderr:
        return replace(crash, message=crash.message.partition("\n")[0])
    message = without_afterthoughts(crash.message)
    # Further lines may be the message's own: surely, if a reporter's hint closes it.
    went_on = remains.left_by_exit and message == crash.message and re.search(r"\n\S", message)
    return None if went_on or message.count("\n") >= 10 else replace(crash, message=message)


def _advice(headline: str, killed: bool, oom_killed: bool | None, fault: str) -> str:
    less_memory = "Lower the batch size or the data-loader workers, or choose a larger instance."
    if headline.startswith("Out of memory"):
        return f"The container's memory cgroup confirms it. {less_memory}"
    if killed:
        check = "could not be read" if oom_killed is None else "counted no such kill"
        return f"Out of memory is the likely cause, though the cgroup {check}."
    if _DEVICE_MEMORY.search(headline):
        return "The GPU is out of memory. Lower the batch size, or shard the model."
    if "<no Python frame>" in fault and 'File "' not in fault:
        return (
            "The script had ended, and Python was shutting down. A thread may still have been at "
            "work: join your threads, and wait for asynchronous collectives, before the end."
        )
    return ""


def _detail(trace: str, remains: ExitEvidence) -> str:
    parts = [trace.strip()]
    for stream, output in (("stderr", remains.stderr), ("stdout", remains.stdout)):
        # The traceback stands above already.
        output = output.replace(trace, "") if trace else output
        if lines := "\n".join(output.splitlines()[-_LAST_LINES:]).strip():
            parts.append(f"Last {stream} of rank {remains.rank}:\n{lines[-8000:]}")
    return "\n\n".join(filter(None, parts))


def _mpirun_message(output: str) -> str:
    """mpirun says what is wrong first, mostly in a box, and then goes on at length."""
    found = re.search(r"(?ms)^-{20,}\n(.+?)\n(?:-{20,}|\n(?! ))|^(mpirun: [^\n]+)", output)
    return " ".join((found[1] or found[2]).split()) if found else dying_words(output)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
