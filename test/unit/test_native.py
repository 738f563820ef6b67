"""Native errors, in the forms that their libraries give them, and what is made of each."""

import random
import re
from dataclasses import replace

import pytest

from trainlaunch.coordinator.controller import PhaseReports, judge
from trainlaunch.coordinator.messages import Done
from trainlaunch.diagnose.broken import RankDevice
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.failure import ExitEvidence, explain
from trainlaunch.diagnose.native import read_logs, read_words
from trainlaunch.diagnose.native_table import ROWS
from trainlaunch.diagnose.tracebacks import Crash, Frame

BROKEN, TIMEOUT, VICTIM, OTHER = "broken", "timeout", "victim", "other"
HINTS = (
    "\nSearch for `cudaErrorECCUncorrectable' in https://docs.nvidia.com/cuda for more information."
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the "
    "stacktrace below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
    "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
FRAMES = "\nException raised from check at ../c10/X.cpp:43 (most recent call first):\n" + "".join(
    f"frame #{n}: <unknown function> + 0x94ac3 (0x7f in /lib/libc.so.6)\n" for n in range(45)
)
WATCHDOG = "[PG 0 Rank 3] Process group watchdog thread terminated with exception: "
UNCAUGHT = "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
ECC = "CUDA error: uncorrectable ECC error encountered"
NCCL_LOG = "\n[2026-01-05 10:00:01] algo-2:412:533 [5] enqueue.cc:1451 NCCL WARN "
NRT_LOG = "2025-Oct-01 23:48:34.002260 516:517 ERROR  TDRV:exec_request_process_errors      "
NRT_FATAL = f"{NRT_LOG}(FATAL-RT-UNDEFINED-STATE) "
NRT_DUMP = "2025-Oct-01 23:48:34.002261 516:517 ERROR   NRT:nrt_infodump       LNC: 0\n" * 80
CCOM_WAIT = (
    "2023-Aug-01 16:14:43.0241 33:34 [29] include/socket.h:579 CCOM WARN Timeout waiting for RX "
    "(waited 120 sec) - retrying\n"
)
OFI = "NET/OFI Request 0x7f14 completed with error. RC: 103. Error: 4126 (Unresponsive receiver)"
COLLECTIVES = "missing collectives status on Neuron Device 0 NC 0, model 0 - suspected hang"
COMPUTE = "[ND 1][NC 0] execution timeout (30000 ms) on model x.neff, waiting for execution"
XID = "[9251.7] NVRM: Xid (PCI:0000:10:1c): "
LAUNCH_FAILURE = "CUDA error: unspecified launch failure"
STEPS = "".join(f"step {n}\n" for n in range(10))


def nccl(what, last):
    return (
        f"NCCL error in: /pytorch/NCCLUtils.cpp:77, {what}, NCCL version 2.27.3\n"
        f"ncclSomeError: A call failed.\nLast error:\n{last}"
    )


SYSTEM_ERROR = nccl("unhandled system error (run with NCCL_DEBUG=INFO for details)", "Unknown")
MESSAGES = [
    (ECC, BROKEN),
    ("CUDA error: uncorrectable NVLink error detected during the execution", BROKEN),
    ("CUDA error (/hopper/launch.h:198): uncorrectable ECC error encountered", BROKEN),
    ("/te/a.cu:41 in function cast: CUDA Error: uncorrectable ECC error encountered", BROKEN),
    (
        "Bad StatusOr access: INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error "
        "encountered",
        BROKEN,
    ),
    ("Triton Error [CUDA]: uncorrectable ECC error encountered", BROKEN),
    (
        nccl("unhandled cuda error", "Cuda failure 214 'uncorrectable ECC error encountered'"),
        BROKEN,
    ),
    ("Failed to execute the model status=1201 message=", BROKEN),
    ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", VICTIM),
    (nccl("unhandled system error", OFI), VICTIM),
    (nccl("internal error", "NET/IB : Got completion from peer 10.0.0.1<3> with error 12"), VICTIM),
    ("NCCL error: remote process exited or there was a network error, NCCL version 2.14", VICTIM),
    ("Failed to execute the model status=1206 message=", VICTIM),
    ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=199)", TIMEOUT),
    ("Failed to execute the model status=5 message=Timeout Exceeded", TIMEOUT),
    ("Failed to execute the model status=1200 message=", TIMEOUT),
    ("[../gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1000ms for recv", TIMEOUT),
    ("[enforce fail at /gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes", VICTIM),
    ("CUDA error: an illegal memory access was encountered", OTHER),
    ("CUDA error: device-side assert triggered", OTHER),
    ("CUDA error: hardware stack error", OTHER),
    ("CUDA error: invalid device ordinal", OTHER),
    ("CUDA error: the launch timed out and was terminated", OTHER),
    (LAUNCH_FAILURE, OTHER),
    ("CUDA out of memory. Tried to allocate 2.00 GiB.", OTHER),
    (nccl("invalid usage", "Duplicate GPU detected : rank 0 and rank 1"), OTHER),
    (SYSTEM_ERROR, OTHER),
    ("[F517 ProcessGroupNCCL.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds", OTHER),
    ("Failed to execute the model status=1003 message=Numerical Error", OTHER),
    ("Failed to execute the model status=1006 message=", OTHER),
    ("Failed to execute the model status=1004 message=", OTHER),
    ("nrt_tensor_allocate status=4", OTHER),
    ("Bad StatusOr access: INTERNAL: RunNeuronCCImpl: Connection refused", OTHER),
]
# A line of a log, the error that follows it, and what the two are.
LOGS = [
    (f"{NCCL_LOG}Cuda failure 'uncorrectable ECC error encountered'", SYSTEM_ERROR, BROKEN),
    (f"{NRT_FATAL}[ND 4] Uncorrectable HBM memory error is detected.", "it failed", BROKEN),
    (f"{NRT_LOG}[MLA 4][NC 0] DMA TX engine 0 is in an abort state", "NRT_TIMEOUT", BROKEN),
    (f"{XID}79, pid=1896, GPU has fallen off the bus.", LAUNCH_FAILURE, BROKEN),
    (
        f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
        LAUNCH_FAILURE,
        BROKEN,
    ),
    (f"{XID}31, pid=1896, MMU Fault", LAUNCH_FAILURE, OTHER),
    (f"{XID}94, pid=1896, Contained: SM", LAUNCH_FAILURE, OTHER),
    (f"{NCCL_LOG}{OFI}", SYSTEM_ERROR, VICTIM),
    (
        "libfabric:45:17::efa:cq:handle_error():737<warn> Unresponsive receiver",
        SYSTEM_ERROR,
        VICTIM,
    ),
    (f"{NRT_FATAL}{COLLECTIVES}", "it failed", TIMEOUT),
    (f"{NRT_FATAL}{COMPUTE}", "Bad StatusOr access: INTERNAL: failed", TIMEOUT),
    (CCOM_WAIT, "Bad StatusOr access: INTERNAL: failed", TIMEOUT),
    (f"{NRT_LOG}{COMPUTE}, potentially caused by DGE notifications", "NRT_TIMEOUT", OTHER),
    (f"{NRT_LOG}NeuronCore(s) not available - Requested:nc1", "nrt_init() failed", OTHER),
]


def ended(status=1, **remains):
    return explain(ExitEvidence("algo-2", 11, "/code", status, **remains))


def error(message, kind="RuntimeError", module="builtins", **more):
    return Crash(kind, message, (Frame("/code/train.py", 7),), "", module, **more)


def sort(cause):
    assert cause.retry == (not cause.broken)
    assert not (cause.broken and cause.is_secondary)
    if cause.broken:
        return BROKEN
    return TIMEOUT if cause.timed_out else VICTIM if cause.is_secondary else OTHER


def endings(message):
    full = message + HINTS + FRAMES
    traceback = 'Traceback (most recent call last):\n  File "/code/train.py", line 7, in f\n'
    labelled = re.sub(r"(?m)^", "[rank11]: ", f"{traceback}RuntimeError: {full}")
    return {
        "raised": ended(crash=error(full)),
        "in torch's own type": ended(crash=error(full, "AcceleratorError", "torch")),
        "wrapped": ended(crash=error("it failed", "ValueError", origin=error(full))),
        "with no probe": ended(stderr=STEPS + labelled),
        "aborted": ended(-6, stderr=STEPS + UNCAUGHT + WATCHDOG + full + FRAMES),
        "aborted behind a shell": ended(134, stderr=f"{UNCAUGHT}{WATCHDOG}{full}Aborted\n"),
        "aborted, and the shell chose 1": ended(1, stderr=UNCAUGHT + WATCHDOG + full),
        "with only what()": ended(-6, stderr=f"  what():  {WATCHDOG}{full}"),
    }


@pytest.mark.parametrize(("message", "expected"), MESSAGES, ids=lambda text: text[-40:])
def test_a_message_means_the_same_however_it_arrives(message, expected):
    for how, cause in endings(message).items():
        assert sort(cause) == expected, how
        assert message.strip().splitlines()[-1] in cause.headline.partition("\n")[0], how
        assert not re.search("frame #|TORCH_USE_CUDA_DSA|asynchronously", cause.headline), how


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize(("line", "message", "expected"), LOGS, ids=lambda text: text[-30:])
def test_the_log_tells_what_a_generic_error_hides(line, message, expected, stream):
    log = f"{STEPS}{line}\n{NRT_DUMP}"
    for cause in (ended(crash=error(message), **{stream: log}), ended(-6, **{stream: log})):
        assert sort(cause) == expected
        assert line.strip()[-14:] in cause.headline.partition("\n")[0]
    # The script went on to work, or has an error of its own.
    for cause in (
        ended(crash=error("it failed"), **{stream: log + STEPS}),
        ended(crash=error("it failed"), **{stream: log + "\r 5%|  | 5/99 [00:05, 1.0it/s]" * 9}),
        ended(crash=error("no data", "ValueError"), **{stream: log}),
    ):
        assert (sort(cause), "\n" in cause.headline) == (OTHER, False)


def test_every_row_has_a_source_and_an_example():
    readings = [read_words(message) for message, _ in MESSAGES]
    readings += [read_logs([line], warnings_too=True)[0] for line, _, _ in LOGS]
    assert {reading.row for reading in readings} == set(ROWS)
    assert all(row.source for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        "ECC error",
        "uncorrectable ECC error encountered",
        f"we retry after {ECC}",
        "checking for Xid 79, GPU has fallen off the bus",
        "CUDA error count: 0, uncorrectable ECC error encountered: 0",
        "set NRT_TIMEOUT higher: execution timeout",
        "NCCL error: the connection closed, I think",
        "status=1201",
    ],
)
def test_the_scripts_own_words_never_count(text):
    for cause in (
        ended(crash=error(text)),
        ended(3, stderr=f"{text}\n"),
        ended(3, stdout=f"{text}\n"),
        ended(-6, stderr=f"{text}\n"),
        ended(crash=error(LAUNCH_FAILURE), stdout=f"{text}\n"),
    ):
        assert sort(cause) == OTHER


@pytest.mark.parametrize("kind", ["ValueError", "AssertionError", "MyError"])
def test_only_the_types_of_native_code_count(kind):
    assert sort(ended(crash=error(ECC, kind))) == OTHER


@pytest.mark.parametrize(
    "line",
    [
        CCOM_WAIT,
        f"{NCCL_LOG}socketProgress: Connection closed by remote peer algo-1<4>\n",
        f"{NCCL_LOG}Cuda failure 'out of memory'\n",
        f"{XID}48, pid=1, from last week\n",
    ],
)
def test_a_warning_of_a_healthy_job_explains_no_error_of_its_own(line):
    for crash in (error("shapes do not match"), error("CUDA error: device-side assert triggered")):
        cause = ended(crash=crash, stdout=line)
        assert (sort(cause), cause.headline) == (OTHER, f"RuntimeError: {crash.message}")
    assert sort(ended(-6, stdout=line, stderr="free(): invalid pointer\n")) == OTHER


@pytest.mark.parametrize(
    "line",
    [
        "[W socket.cpp:663] [c10d] The client socket has failed to connect to [algo-1]:29500 "
        "(errno: 111 - Connection refused).",
        f"{NCCL_LOG}socketProgress: Connection closed by remote peer algo-1<4>",
    ],
)
def test_a_quiet_ranks_old_warning_makes_no_victim_of_an_error_of_cuda(line):
    cause = ended(crash=error(LAUNCH_FAILURE), stderr=f"{line}\n")
    assert (sort(cause), cause.headline) == (OTHER, f"RuntimeError: {LAUNCH_FAILURE}")


def test_a_clean_up_that_times_out_makes_no_victim():
    unwinding = error("shapes do not match", handler=Frame("/code/train.py", 9))
    assert sort(ended(crash=unwinding, stdout=f"{NRT_FATAL}{COLLECTIVES}\n")) == OTHER


def test_a_broken_device_shows_through_any_chain():
    hidden = error(ECC, hidden=True, survived=True)
    assert sort(ended(crash=error("gave up", "ValueError", origin=hidden))) == BROKEN
    assert sort(ended(crash=error(nccl("internal error", OFI), origin=hidden))) == BROKEN


def test_a_broken_device_is_found_behind_a_trackers_summary():
    stderr = f"RuntimeError: {ECC}{HINTS}" + "wandb:   loss 0.25\n" * 12
    assert sort(ended(stderr=stderr, exit_call=Crash("SystemExit", "1", (), ""))) == BROKEN


def test_a_broken_device_is_found_behind_a_progress_bar_and_a_launchers_report():
    stderr = (
        f" 10%| | 10/99 [00:05<00:50,  1.87s/it][rank3]:[E723 ProcessGroupNCCL.cpp:1515] {WATCHDOG}"
        f"{ECC}{HINTS}{FRAMES}E0517 08:24:03 140 torch/distributed/elastic/api.py:826] failed\n"
        'Traceback (most recent call last):\n  File "run.py", line 8, in run\n'
        f"torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n{STEPS}"
    )
    assert ended(stderr=stderr).headline == f"A GPU on algo-2 is broken: {ECC}"


@pytest.mark.parametrize(
    ("message", "stdout", "placement", "device"),
    [
        (ECC, "", RankDevice(), "A GPU"),
        (ECC, "", RankDevice(None, ("6",)), "GPU 6"),
        (ECC, "", RankDevice(1, ("4", "GPU-aa")), "GPU GPU-aa"),
        (ECC, LOGS[0][0], RankDevice(3), "GPU 5"),
        (LAUNCH_FAILURE, LOGS[3][0], RankDevice(3), "GPU 0000:10:1c"),
        ("it failed", LOGS[1][0], RankDevice(3), "Neuron device 4"),
        ("NRT_EXEC_HW_ERR_NC_UE", "", RankDevice(3), "NeuronCore 3"),
    ],
)
def test_the_device_is_the_messages_or_else_the_ranks(message, stdout, placement, device):
    cause = ended(crash=error(message), stdout=stdout, placement=placement)
    assert cause.headline.startswith(f"{device} on algo-2 is broken: ")
    assert "SageMaker repairs hosts only after a job has failed" in cause.advice
    assert ("of its local rank" in cause.advice) == (device in ("GPU GPU-aa", "NeuronCore 3"))


def judged(causes, states=(), exits=(), final=()):
    done = Done(1, exits=tuple(exits), causes=tuple(final), states=tuple(states))
    return judge(PhaseReports(tuple(causes), True, {"": done}), "")


@pytest.mark.parametrize("seed", range(20))
def test_a_broken_device_is_the_cause_whenever_it_is_heard(seed):
    chance = random.Random(seed)
    broken = ended(crash=error(ECC))
    flags = ("is_secondary", "hung", "gave_up", "unwinding", "on_device", "retry")
    causes = [
        Cause("x", "algo-1", n, **{f: True}) for n, f in enumerate(chance.choices(flags, k=4))
    ]
    causes.insert(chance.randrange(5), broken)
    later = Cause("The script exited with code 1", broken.host, broken.rank, retry=True)
    cause = judged(causes, final=[later]).cause
    assert (cause.headline, cause.retry) == (broken.headline, False)


def timeouts(*lines):
    causes = [ended(crash=error("it failed"), stdout=f"{NRT_FATAL}{line}") for line in lines]
    causes = [replace(cause, rank=rank) for rank, cause in enumerate(causes)]
    return causes, [RankExit(cause.rank, "h", 1, timed_out=True) for cause in causes]


def test_neurons_timeouts_blame_the_rank_that_stands_elsewhere():
    causes, exits = timeouts(COLLECTIVES)
    places = ["train.py:7", "train.py:7", "data.py:3", "train.py:7"]
    states = [RankState(rank, "h", place=place) for rank, place in enumerate(places)]
    cause = judged(causes, states, exits).cause
    assert (cause.rank, cause.place, cause.retry) == (2, "data.py:3", True)
    assert "rank 2 did not arrive, and ranks 0-1, 3 wait in a collective" in cause.headline


def test_where_none_is_absent_the_rank_whose_device_hung_is_blamed():
    causes, exits = timeouts(COLLECTIVES, COMPUTE, COLLECTIVES)
    states = [RankState(rank, "h", "failed", f"train.py:{rank}") for rank in range(3)]
    cause = judged(causes, states, exits).cause
    assert (cause.rank, cause.retry) == (1, True)
    assert COMPUTE in cause.headline


@pytest.mark.parametrize("piece", [" ", "[rank0]:"])
def test_one_very_long_line_is_read_like_any(piece):
    assert sort(ended(stderr=f"{piece * 8000}\n{ECC}\n")) == BROKEN
