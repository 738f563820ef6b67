"""Turns what is known of one failure into a Cause."""

import re
import signal
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.cause import Cause, Failure, clip
from trainlaunch.diagnose.exceptions import find_dead_worker
from trainlaunch.diagnose.native import (
    Complaint,
    Reading,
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
from trainlaunch.diagnose.native_table import CUDA, NEURON
from trainlaunch.diagnose.tracebacks import Crash, dumped_stack, last_traceback, place, user_frames
from trainlaunch.errors import JobError

_REPEATS = re.compile(r"(Syntax|Indentation|Tab|Import|ModuleNotFound)Error")
# argparse and click, which exit with 2; then transformers and Hydra.
_USAGE_ERROR = re.compile(r"(?ms)^[Uu]sage: .*^(\S+( \S+)*: error|Error): ")
_BAD_ARGUMENTS = re.compile(
    r"not used by the HfArgumentParser|Could not override '|hydra\.cc/docs/.*override_grammar"
)
_FAULTS = {signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
# As multiprocessing reports its workers.
_CHILD_KILLED = re.compile("signal:? (Killed|SIGKILL)")
_OUT_OF_MEMORY = (
    "The container's memory cgroup confirms it. Lower the batch size or the data-loader workers, "
    "or choose a larger instance."
)
_LAST_LINES = 40
_NOTE = 200
_SILENT_ABOUT_CHILD = ("CalledProcessError", "ChildFailedError")
# Like a native one, these exceptions may leave the reason to what a library has logged.
_GENERIC = re.compile(
    r"Exception|SystemError|.*(CalledProcessError|ChildFailedError|ExitedException)"
)

SCRIPT = "The script"


@dataclass(frozen=True)
class RankDevice:
    """What is known of a rank's device, for a message that names none."""

    local_rank: int | None = None
    # The host's own numbers or UUIDs of the devices that the job can see.
    visible: tuple[str, ...] = ()

    def name(self, index: int) -> str:
        return self.visible[index] if index < len(self.visible) else str(index)


@dataclass(frozen=True)
class ExitEvidence:
    """All that is known of how one rank ended."""

    host: str
    rank: int
    code_folder: str
    # The exit code, or minus the signal.
    status: int
    # From the probe: the exception that it ended on, its own SystemExit, and faulthandler's dump.
    crash: Crash | None = None
    exit_call: Crash | None = None
    fault: str = ""
    # By pid: the statuses of its children that have failed, and its data-loader workers' dumps.
    children: Mapping[int, int] = field(default_factory=dict)
    worker_faults: Mapping[int, str] = field(default_factory=dict)
    stdout: str = ""
    stderr: str = ""
    # The part of both that is recent enough to explain its end. None for all of it.
    last_words: tuple[str, str] | None = None
    # Whether the cgroup counted an out-of-memory kill. None where it cannot be read.
    oom_killed: bool | None = None
    script_reason: str = ""
    # What to call the program that it ran.
    program: str = SCRIPT
    placement: RankDevice = field(default_factory=RankDevice)


def exit_code(status: int) -> int:
    return 128 - status if status < 0 else status


def ending(status: int) -> str:
    if status < 0:
        return f"was killed by {_signal_name(-status)}"
    if 128 < status < 128 + signal.SIGRTMIN:
        return f"exited with code {status} (a shell's way to report {_signal_name(status - 128)})"
    return f"exited with code {status}"


def explain(evidence: ExitEvidence) -> Cause:
    status = evidence.status
    # A script that turns faulthandler on itself has the dump in its own stderr.
    fault = evidence.fault or (python_dump(evidence.stderr) if exit_code(status) > 128 else "")
    crash = evidence.crash
    stdout, stderr = evidence.last_words or (evidence.stdout, evidence.stderr)
    own, call = replace(evidence, stdout=stdout, stderr=stderr), evidence.exit_call
    if not crash and status == 1 and not fault:
        crash = _final_traceback(stderr, has_exited=bool(call))
    elif crash and crash.kind in _SILENT_ABOUT_CHILD and crash.text.strip() in own.stderr:
        # The child had no probe. What it said last comes just before its parent's traceback.
        earlier = own.stderr.rpartition(crash.text.strip())[0]
        crash = _final_traceback(earlier, has_exited=True) or crash

    if crash and (finding := crash.finding):
        # Our own traceback says only where the finding was raised.
        output = _detail("", evidence) if finding.with_output else ""
        cause = Cause(crash.message, evidence.host, evidence.rank, detail=output)
        if broken := [reading for reading in _readings_of(crash) if reading.is_broken]:
            return as_broken(cause, broken, evidence.placement)
        return replace(cause, finding=finding)
    worker = crash and find_dead_worker(crash, evidence.children, evidence.worker_faults)
    # A launcher kills a rank that has raised and is slow to exit.
    killed, note = exit_code(status) == 128 + signal.SIGKILL and not crash, ""
    if crash and worker:
        how = "ended unexpectedly" if worker.status is None else ending(worker.status)
        headline, note = f"A data-loader worker (pid {worker.pid}) {how}", worker.hint
        frames, trace, readings = worker.frames, worker.fault or crash.text, []
        killed = worker.status == -signal.SIGKILL
    elif crash:
        (headline, frames), trace = exceptions.summarize(crash), crash.text
        readings = _readings_of(crash)
    else:
        said, readings = _last_words(own)
        headline = f"{evidence.program} {ending(status)}{said}"
        frames, trace = dumped_stack(fault), fault
        if call:
            frames, note = call.frames, _handled_at(call, evidence.code_folder)
            readings = _readings_of(call) + readings
    readings = _with_logs(readings, crash, evidence)
    broken = [reading for reading in readings if reading.is_broken]
    # A rank that crashed has a fault of its own, whatever it said of its peers.
    crashed = not crash and exit_code(status) - 128 in _FAULTS
    native = readings[0] if readings and not crashed else None
    complaint = native.complaint if native else None
    if crash and exceptions.trigger(crash).refusal:
        complaint = Complaint.MISMATCH
    if native and native.from_log and native.line not in headline:
        headline = f"{native.line}\nThen: {headline}"

    out_of_memory = evidence.oom_killed and (killed or _CHILD_KILLED.search(headline))
    advice = (
        _OUT_OF_MEMORY if out_of_memory else _advice(native, killed, evidence.oom_killed, fault)
    )
    if out_of_memory:
        headline = f"Out of memory: the kernel killed a process. {headline}"
    stderr = evidence.stderr[-8000:]
    repeats = (
        status in (126, 127)
        or (status == 2 and _USAGE_ERROR.search(stderr))
        or _BAD_ARGUMENTS.search(f"{headline}\n{stderr}")
    )
    cause = Cause(
        headline=headline,
        host=evidence.host,
        rank=_rank_behind_launcher(crash, evidence),
        place=place(frames, evidence.code_folder),
        advice=f"{note} {advice}".strip(),
        detail=_detail(trace, evidence),
        script_reason=evidence.script_reason,
        exit_code=exit_code(status),
        is_secondary=complaint is not None,
        timed_out=complaint is Complaint.TIMEOUT,
        gave_up=not crash and exit_code(status) <= 128,
        retry=not (repeats or (crash and _REPEATS.fullmatch(crash.kind))),
        on_device=bool(native and native.row.on_device),
    )
    return as_broken(cause, broken, evidence.placement) if broken else cause


def explain_launcher(
    runner: str, host: str, status: int, output: str, *, ranks_were_running: bool
) -> Cause:
    crash = last_traceback(output)
    said = f"{crash.kind}: {crash.message}" if crash else _mpirun_message(output)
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
    if isinstance(error, JobError):
        return Cause(str(error), host)
    return Cause(
        f"A bug in trainlaunch: {type(error).__name__}: {error}",
        host,
        advice="Please report it, with this traceback.",
        detail="".join(traceback.format_exception(error)),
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


def _readings_of(crash: Crash) -> list[Reading]:
    """Only the exception that set the chain off can make a victim. Any can tell of a device."""
    others = filter(None, map(read_crash, exceptions.links(crash)))
    first = read_crash(exceptions.trigger(crash))
    return [*filter(None, [first]), *(other for other in others if not other.complaint)]


def _with_logs(said: list[Reading], crash: Crash | None, evidence: ExitEvidence) -> list[Reading]:
    """Add what libraries logged just before the end: in front, where the error says little."""
    first = exceptions.trigger(crash) if crash else None
    if first and not (has_native_type(first) or _GENERIC.fullmatch(first.kind)):
        return said
    aborted = not crash and exit_code(evidence.status) == 128 + signal.SIGABRT
    vague = said[0].row.vague if said else aborted and ends_in_log(dying_words(evidence.stderr))
    logged = read_logs((evidence.stderr, evidence.stdout), warnings_too=vague)
    if first and first.handler and not said:  # Its clean-up may have met the peers that it failed.
        logged = [reading for reading in logged if not reading.complaint]
    if said and said[0].row.library == CUDA:  # No wait for a peer makes a kernel fail.
        logged = [reading for reading in logged if reading.row.fatal or not reading.complaint]
    if not (said and vague):
        return said + logged
    better = [reading for reading in logged if not reading.row.vague]
    return better + said + logged


def _last_words(evidence: ExitEvidence) -> tuple[str, list[Reading]]:
    """What to add to the headline, and what the table makes of it."""
    number = exit_code(evidence.status) - 128
    if evidence.status in (-signal.SIGKILL, -signal.SIGSEGV):
        return "", []
    if evidence.status < 0 or number == signal.SIGABRT:
        words = dying_words(evidence.stderr)
        line = "".join(re.findall(r"what\(\): +(.+)", words)[:1] or words.splitlines()[:1])
        label = "Its last line: " if line == words and not line.startswith("Fatal Python") else ""
        return f". {label}{line}" if line else "", [*filter(None, [read_words(words)])]
    error, last = telling_lines(evidence.stderr, evidence.stdout)
    said = (f". It said: {error}" if error else "") + (f". Its last line: {last}" if last else "")
    return said.replace(".. ", ". "), [*filter(None, [read_words(last or error)])]


def _final_traceback(stderr: str, *, has_exited: bool) -> Crash | None:
    """An exception that other output follows was handled, and is not the cause."""
    crash = last_traceback(stderr)
    if not crash:
        return None
    if "ChildFailedError" in stderr:
        return replace(crash, message=crash.message.partition("\n")[0])
    message = without_afterthoughts(crash.message)
    # Further lines may be the message's own: surely, if a reporter's hint closes it.
    went_on = has_exited and message == crash.message and re.search(r"\n\S", message)
    return None if went_on or message.count("\n") >= 10 else replace(crash, message=message)


def _advice(native: Reading | None, killed: bool, oom_killed: bool | None, fault: str) -> str:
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
        output = output.replace(trace, "") if trace else output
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


# JOINED: Words the failure of a broken device.
_NO_RESTART = (
    "No restart in place can mend that, so the job fails now. SageMaker repairs hosts only after a "
    "job has failed"
)
_GPU_REPAIR = (
    ": it checks the GPUs, reboots or replaces the host, and starts the job again. On another "
    "cluster, take the host out of service."
)
_NEURON_REPAIR = ", and documents that for GPUs alone. If it does not, start the job on new hosts."
_NEURON_DEVICE = re.compile(r"(?:\[ND |\[MLA |Neuron Device |\bnd)(\d+)")
_PCI_ADDRESS = re.compile(r"Xid \(PCI:([\w:.]+)\)")


def as_broken(cause: Cause, readings: Sequence[Reading], placement: RankDevice) -> Cause:
    """`readings` all tell of a broken device, the most telling first."""
    first = readings[0]
    on_neuron = first.row.library == NEURON
    kind = "NeuronCore" if on_neuron else "GPU"
    named = next(filter(None, (_named_device(reading, placement) for reading in readings)), "")
    notes = [first.row.advice]
    if named:
        device = named
    elif len(placement.visible) == 1:
        device = f"{kind} {placement.name(0)}"
    elif placement.local_rank is not None:
        device = f"{kind} {placement.name(placement.local_rank)}"
        notes.append("The message names no device, so that is the one of its local rank.")
    else:
        device = f"A {kind}"
    cause = replace(cause, advice=" ".join(filter(None, notes)))
    return blame_device(cause, device, first.line, on_neuron=on_neuron)


def as_lost(cause: Cause, lost: Mapping[int, str]) -> Cause:
    """The ranks of a GPU that has fallen off the bus see only an unspecified failure."""
    gpu = min(lost)
    why = f'its driver says "{lost[gpu].strip("[]")}".'
    seen = f"The rank had failed with: {cause.brief}" if cause.headline else ""
    return blame_device(replace(cause, advice=seen), f"GPU {gpu}", why)


def blame_device(cause: Cause, device: str, why: str, *, on_neuron: bool = False) -> Cause:
    repair = _NEURON_REPAIR if on_neuron else _GPU_REPAIR
    return replace(
        cause,
        headline=f"{device} on {cause.host} is broken: {why}",
        advice=f"{_NO_RESTART}{repair} {cause.advice}".strip(),
        broken=device,
        is_secondary=False,
        timed_out=False,
        gave_up=False,
        retry=False,
    )


def _named_device(reading: Reading, placement: RankDevice) -> str:
    if reading.gpu is not None:
        return f"GPU {placement.name(reading.gpu)}"
    if found := _PCI_ADDRESS.search(reading.line):
        return f"GPU {found[1]}"
    found = _NEURON_DEVICE.search(reading.line) if reading.row.library == NEURON else None
    return f"Neuron device {found[1]}" if found else ""
