"""Turns the evidence of one failure into a `Cause`. For a rank's failure, begin at `explain`."""

import re
import signal
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainlaunch.diagnose import allocation, exceptions
from trainlaunch.diagnose.broken import RankDevice, blame_broken_device
from trainlaunch.diagnose.cause import Cause, Failure, clip
from trainlaunch.diagnose.kernel_asserts import explain_assert
from trainlaunch.diagnose.native import (
    Complaint,
    NativeError,
    complaint_in,
    complaint_of,
    dying_words,
    ends_in_log,
    has_native_type,
    python_dump,
    read_crash,
    read_logs,
    read_words,
    telling_lines,
    without_afterthoughts,
)
from trainlaunch.diagnose.native_table import CUDA
from trainlaunch.diagnose.shortage import FullDisk, JobMemory, explain_full_disk, explain_kill
from trainlaunch.diagnose.tracebacks import (
    RANK_PREFIX,
    Blame,
    Crash,
    Frame,
    dumped_stack,
    last_traceback,
    place,
    user_frames,
)
from trainlaunch.errors import JobError, lacking

SCRIPT = "The script"

_REPEATS = re.compile(r"(Syntax|Indentation|Tab|Import|ModuleNotFound)Error")
# argparse and click print a usage error and exit with 2. transformers and Hydra raise instead.
_USAGE_ERROR = re.compile(r"(?ms)^[Uu]sage: .*^(\S+( \S+)*: error|Error): ")
_BAD_ARGUMENTS = re.compile(
    r"not used by the HfArgumentParser|Could not override '|hydra\.cc/docs/.*override_grammar"
)
_FATAL_SIGNALS = {signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
# multiprocessing, subprocess, shells and process pools report a killed child in these words.
_CHILD_KILLED = re.compile(r"\b(Killed|SIGKILL|(code|status) (137|-9)|terminated abruptly)\b")
_KILLED_FOR_MEMORY = "Out of memory: the kernel killed a process."
_GLOO_ON_LOOPBACK = re.compile(r"connectFullMesh failed.*remote=\[(127\.[\d.]+|::1)\]")
_OWN_NAME_IS_LOOPBACK = (
    "A host's own name resolves to the loopback address {} there, so Gloo told the others to reach "
    "it at that. Set GLOO_SOCKET_IFNAME to the hosts' network interface, such as eth0, or take "
    "that line out of each host's /etc/hosts."
)
_LAST_LINES = 40
_NOTE = 200
_SILENT_ABOUT_CHILD = ("CalledProcessError", "ChildFailedError")
# Like a native one, these exceptions may leave the reason to what a library has logged.
_GENERIC = re.compile(
    r"Exception|SystemError|.*(CalledProcessError|ChildFailedError|ExitedException)"
)


@dataclass(frozen=True)
class ExitEvidence:
    """All that is known of how one rank ended."""

    host: str
    rank: int
    code_folder: str
    # The status is the exit code, or minus the signal.
    status: int
    # The probe reports an uncaught exception, a SystemExit, or faulthandler's dump.
    crash: Crash | None = None
    exit_call: Crash | None = None
    fault: str = ""
    # These map a pid to the status of a failed child, and to the dump of a data-loader worker.
    children: Mapping[int, int] = field(default_factory=dict)
    worker_faults: Mapping[int, str] = field(default_factory=dict)
    stdout: str = ""
    stderr: str = ""
    # Only this end of stdout and of stderr is recent enough to explain the exit. None means all.
    last_words: tuple[str, str] | None = None
    # True if the cgroup counted an out-of-memory kill, and None if its counter cannot be read.
    oom_killed: bool | None = None
    # True if the ranks ran on for a while after the latest such kill.
    has_outlived_kill: bool = False
    # These say what the job's processes held shortly before, and which disk had no room.
    memory: JobMemory | None = None
    full_disk: FullDisk | None = None
    # This is the rank's last step. It is 0 if steps are not counted, or none was finished.
    step: int = 0
    script_reason: str = ""
    # True if the job's hosts are on several machines, which do not share a loopback.
    has_other_machines: bool = False
    # The message calls the rank's program by this name.
    program: str = SCRIPT
    placement: RankDevice = field(default_factory=RankDevice)

    @property
    def recent_output(self) -> tuple[str, str]:
        return self.last_words or (self.stdout, self.stderr)


@dataclass(frozen=True)
class _Symptoms:
    """What one way of ending shows: an exception, a worker's death, or only an exit status."""

    headline: str
    # `frames` hold the line at fault, and `trace` is the traceback or the stack dump.
    frames: tuple[Frame, ...]
    trace: str
    # The most informative error comes first.
    errors: list[NativeError]
    note: str = ""
    # True if SIGKILL ended the rank or its worker.
    killed: bool = False


def explain(evidence: ExitEvidence) -> Cause:
    """Say why a rank failed, from its exception, its dead worker or its exit status."""
    code = exit_code(evidence.status)
    # A script that turns faulthandler on itself has the dump in its own stderr.
    fault = evidence.fault or (python_dump(evidence.stderr) if code > 128 else "")
    crash = _find_exception(evidence, fault)
    if crash and crash.finding:
        return _explain_own_check(crash, crash.finding, evidence)
    seen = _exception_symptoms(crash, evidence) if crash else _exit_symptoms(evidence, fault)
    errors = _with_logs(seen.errors, crash, evidence)
    # A rank that a fatal signal ended has a fault of its own, whatever it said of its peers.
    native = errors[0] if errors and (crash or code - 128 not in _FATAL_SIGNALS) else None
    complaint = native.complaint if native else None
    if crash and exceptions.trigger(crash).refusal:
        complaint = Complaint.MISMATCH
    headline, advice = _headline_and_advice(seen, native, evidence, fault)
    cause = Cause(
        headline=headline,
        host=evidence.host,
        rank=_rank_behind_launcher(crash, evidence),
        place=place(seen.frames, evidence.code_folder),
        advice=f"{seen.note} {advice}".strip(),
        detail=_detail(seen.trace, evidence),
        script_reason=evidence.script_reason,
        exit_code=code,
        is_secondary=complaint is not None,
        timed_out=complaint is Complaint.TIMEOUT,
        gave_up=not crash and code <= 128,
        retry=not _would_repeat(evidence, crash, headline),
        on_device=bool(native and native.row.on_device),
        step=evidence.step,
    )
    if broken := blame_broken_device(cause, errors, evidence.placement):
        return broken
    if evidence.has_other_machines and (own := _GLOO_ON_LOOPBACK.search(seen.trace or headline)):
        advice = _OWN_NAME_IS_LOOPBACK.format(own[1])
        return replace(cause, advice=advice, is_secondary=False, retry=False)
    return cause if cause.is_secondary else _with_shortage(cause, crash, evidence)


def explain_launcher(
    runner: str, host: str, status: int, output: str, *, ranks_were_running: bool
) -> Cause:
    crash = last_traceback(output)
    said = exceptions.summarize(crash)[0] if crash else _mpirun_message(output)
    complaint = complaint_of(exceptions.trigger(crash)) if crash else complaint_in(output)
    return Cause(
        f"The {runner} launcher {ending(status)}. {said}".strip(),
        host,
        detail=output,
        exit_code=exit_code(status) or 1,
        is_secondary=ranks_were_running or (complaint is not None and "EADDRINUSE" not in output),
        retry=True,
    )


def cause_of_error(error: BaseException, host: str) -> Cause:
    if isinstance(error, Failure):
        return error.cause
    error = lacking(error) or error
    if isinstance(error, JobError):
        return Cause(str(error), host)
    return Cause(
        f"A bug in trainlaunch: {type(error).__name__}: {error}",
        host,
        advice="Please report it, with this traceback.",
        detail="".join(traceback.format_exception(error)),
    )


def exit_code(status: int) -> int:
    return 128 - status if status < 0 else status


def ending(status: int) -> str:
    if status < 0:
        return f"was killed by {_signal_name(-status)}"
    if 128 < status < 128 + signal.SIGRTMIN:
        return f"exited with code {status} (a shell's way to report {_signal_name(status - 128)})"
    return f"exited with code {status}"


def _find_exception(evidence: ExitEvidence, fault: str) -> Crash | None:
    """Give the exception that the probe reported, or else one that ends the rank's stderr."""
    crash, (_, stderr) = evidence.crash, evidence.recent_output
    if not crash and evidence.status == 1 and not fault:
        return _final_traceback(stderr, has_exited=bool(evidence.exit_call))
    if crash and crash.kind in _SILENT_ABOUT_CHILD and crash.text.strip() in stderr:
        # The failed child had no probe. Its traceback comes just before its parent's.
        earlier = stderr.rpartition(crash.text.strip())[0]
        return _final_traceback(earlier, has_exited=True) or crash
    return crash


def _explain_own_check(crash: Crash, blame: Blame, evidence: ExitEvidence) -> Cause:
    """A preflight test has failed. Its traceback shows only our own code, and is left out."""
    output = _detail("", evidence) if blame.with_output else ""
    cause = Cause(crash.message, evidence.host, evidence.rank, detail=output)
    broken = blame_broken_device(cause, _native_errors(crash), evidence.placement)
    return broken or replace(cause, finding=blame)


def _exception_symptoms(crash: Crash, evidence: ExitEvidence) -> _Symptoms:
    worker = exceptions.find_dead_worker(crash, evidence.children, evidence.worker_faults)
    if not worker:
        # A SIGKILL says nothing here, as a launcher kills a rank that raised and is slow to exit.
        headline, frames = exceptions.summarize(crash)
        return _Symptoms(headline, frames, crash.text, _native_errors(crash))
    how = "ended unexpectedly" if worker.status is None else ending(worker.status)
    return _Symptoms(
        f"A data-loader worker (pid {worker.pid}) {how}",
        worker.frames,
        worker.fault or crash.text,
        errors=[],
        note=worker.hint,
        killed=worker.status == -signal.SIGKILL,
    )


def _exit_symptoms(evidence: ExitEvidence, fault: str) -> _Symptoms:
    said, errors = _last_words(evidence.status, *evidence.recent_output)
    frames, note = dumped_stack(fault), ""
    if call := evidence.exit_call:
        frames, note = call.frames, _handled_at(call, evidence.code_folder)
        errors = _native_errors(call) + errors
    headline = f"{evidence.program} {ending(evidence.status)}{said}"
    killed = exit_code(evidence.status) == 128 + signal.SIGKILL
    return _Symptoms(headline, frames, fault, errors, note, killed)


def _with_shortage(cause: Cause, crash: Crash | None, evidence: ExitEvidence) -> Cause:
    """Reword a failure for lack of memory or disk. The traceback keeps the library's own words."""
    last, memory = crash or evidence.exit_call, evidence.memory
    # An exit in an `except` block is put down to the exception that it was handling.
    error = exceptions.trigger(crash) if crash else last and last.origin
    if last and error and not error.survived and allocation.is_failed_allocation(error):
        return allocation.explain(cause, error, last.holdings, memory, evidence.code_folder)
    if not memory or cause.headline.startswith(_KILLED_FOR_MEMORY):
        return cause
    if evidence.full_disk:
        return explain_full_disk(cause, evidence.full_disk, memory)
    # A child's sudden death reaches its parent as all sorts of errors.
    if evidence.oom_killed and not evidence.has_outlived_kill:
        headline = f"{_KILLED_FOR_MEMORY}\nThen: {cause.headline}"
        return replace(cause, headline=headline, advice=explain_kill(memory))
    return cause


def _headline_and_advice(
    seen: _Symptoms, native: NativeError | None, evidence: ExitEvidence, fault: str
) -> tuple[str, str]:
    headline, oom_killed = seen.headline, evidence.oom_killed
    if native and native.from_log and native.line not in headline:
        headline = f"{native.line}\nThen: {headline}"
    if oom_killed and (seen.killed or _CHILD_KILLED.search(headline)):
        advice = explain_kill(evidence.memory) if evidence.memory else ""
        return f"{_KILLED_FOR_MEMORY} {headline}", advice
    if native and native.row.library == CUDA and (asserted := explain_assert(evidence.stderr)):
        return headline, asserted
    return headline, _advice(native, seen.killed, oom_killed, fault)


def _would_repeat(evidence: ExitEvidence, crash: Crash | None, headline: str) -> bool:
    """True for a missing program, wrong arguments, and errors of syntax or import."""
    stderr = evidence.stderr[-8000:]
    return bool(
        evidence.status in (126, 127)
        or (evidence.status == 2 and _USAGE_ERROR.search(stderr))
        or _BAD_ARGUMENTS.search(f"{headline}\n{stderr}")
        or (crash and _REPEATS.fullmatch(crash.kind))
    )


def _rank_behind_launcher(crash: Crash | None, evidence: ExitEvidence) -> int:
    """Without a probe in torchrun's ranks, only torch's prefix says whose traceback it is."""
    if crash and crash is not evidence.crash and "ChildFailedError" in evidence.stderr:
        raised = rf"(?m)^\[rank(\d+)\]: {re.escape(crash.kind)}"
        if ranks := re.findall(raised, evidence.stderr):
            return int(ranks[-1])
    return evidence.rank


def _handled_at(exit_call: Crash, code_folder: str) -> str:
    """An exit in an `except` block hides the exception, unless the script prints it."""
    handled = exit_call.origin
    if not handled or handled.survived or not user_frames(handled.frames):
        return ""
    headline, frames = exceptions.summarize(handled)
    return f"It was handling {clip(headline, _NOTE)} ({place(frames, code_folder)})."


def _native_errors(crash: Crash) -> list[NativeError]:
    """Look the whole chain up in the table. Only its trigger can make the failure secondary."""
    others = filter(None, map(read_crash, exceptions.links(crash)))
    first = read_crash(exceptions.trigger(crash))
    return [*filter(None, [first]), *(other for other in others if not other.complaint)]


def _with_logs(
    said: list[NativeError], crash: Crash | None, evidence: ExitEvidence
) -> list[NativeError]:
    """Add the errors that libraries logged just before the end. They go before a vague error."""
    first = exceptions.trigger(crash) if crash else None
    if first and not (has_native_type(first) or _GENERIC.fullmatch(first.kind)):
        return said
    aborted = not crash and exit_code(evidence.status) == 128 + signal.SIGABRT
    vague = said[0].row.vague if said else aborted and ends_in_log(dying_words(evidence.stderr))
    logged = read_logs((evidence.stderr, evidence.stdout), warnings_too=vague)
    if first and first.handler and not said:
        # The rank failed by itself, and may have lost its peers while it was cleaning up.
        logged = [error for error in logged if not error.complaint]
    if said and said[0].row.library == CUDA:  # No wait for a peer makes a kernel fail.
        logged = [error for error in logged if error.row.fatal or not error.complaint]
    if not (said and vague):
        return said + logged
    better = [error for error in logged if not error.row.vague]
    return better + said + logged


def _last_words(status: int, stdout: str, stderr: str) -> tuple[str, list[NativeError]]:
    """Give the last output as a suffix for the headline, and any native error in that output."""
    number = exit_code(status) - 128
    if status in (-signal.SIGKILL, -signal.SIGSEGV):
        return "", []
    if status < 0 or number == signal.SIGABRT:
        words = dying_words(stderr)
        line = "".join(re.findall(r"what\(\): +(.+)", words)[:1] or words.splitlines()[:1])
        label = "Its last line: " if line == words and not line.startswith("Fatal Python") else ""
        return f". {label}{line}" if line else "", [*filter(None, [read_words(words)])]
    error, last = telling_lines(stderr, stdout)
    said = (f". It said: {error}" if error else "") + (f". Its last line: {last}" if last else "")
    return said.replace(".. ", ". "), [*filter(None, [read_words(last or error)])]


def _final_traceback(stderr: str, *, has_exited: bool) -> Crash | None:
    """Give the exception that ends stderr. If more output follows one, the script handled it."""
    crash = last_traceback(stderr)
    if not crash:
        return None
    if "ChildFailedError" in stderr:
        return replace(crash, message=crash.message.partition("\n")[0])
    message = without_afterthoughts(crash.message)
    # Further lines may belong to the message. They surely do if a hint such as Hydra's ends them.
    went_on = has_exited and message == crash.message and re.search(r"\n\S", message)
    return None if went_on or message.count("\n") >= 10 else replace(crash, message=message)


def _advice(native: NativeError | None, killed: bool, oom_killed: bool | None, fault: str) -> str:
    if killed and oom_killed is None:
        return "It was killed from outside. Whether by the kernel can't be read in this container."
    if killed:
        return "It was killed from outside: not by trainlaunch, and not by the kernel."
    if native and native.row.advice:
        return native.row.advice
    if "<no Python frame>" in fault and 'File "' not in fault:
        return (
            "The script had ended, and Python was shutting down. A thread may still have been at "
            "work: join your threads, and wait for asynchronous collectives, before the end."
        )
    return ""


def _detail(trace: str, evidence: ExitEvidence) -> str:
    parts = [trace.strip()]
    for stream, output in (("stderr", evidence.stderr), ("stdout", evidence.stdout)):
        # The traceback stands above already.
        output = RANK_PREFIX.sub("", output).replace(trace.strip(), "") if trace else output
        if lines := "\n".join(output.splitlines()[-_LAST_LINES:]).strip():
            parts.append(f"Last {stream} of rank {evidence.rank}:\n{lines[-8000:]}")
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
