"""Broken devices, their victims, and restarts. The scripts replay what the native libraries say."""

import textwrap

import pytest
from harness.cluster import ANY_LAUNCHER
from harness.gpus import IDLE, LOST, StandInGpus
from harness.waiting import wait_until

ECC = "CUDA error: uncorrectable ECC error encountered"
HBM = "[ND 4] Uncorrectable HBM memory error is detected."
PRELUDE = f"""
import os, signal, sys, time, marks
ECC = {ECC!r} + "\\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
def neuron_says(text):
    head = "2025-Oct-01 23:48:34.002260 516:517 ERROR  TDRV:exec_request_process_errors  "
    print(head, "(FATAL-RT-UNDEFINED-STATE)", text)
def lose_a_peer():
    print("algo-1:41:53 [0] rdma.cpp:9 NCCL WARN NET/OFI Request 0x7f completed with error")
    raise RuntimeError("NCCL error in: NCCLUtils.cpp:77, unhandled system error")
def abort():
    print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
    print("  what():  [PG 0 Rank 3] Process group watchdog thread terminated with exception:", ECC,
          "\\nframe #4: <unknown function> + 0x94ac3", file=sys.stderr)
    os.abort()
"""


def script(body):
    return PRELUDE + textwrap.dedent(body)


def expect_broken(job, headline, code):
    for host in job.expect(code).hosts:
        assert host.reason.startswith(f"{headline}\n"), host.reason
        assert "SageMaker repairs hosts only after a job has failed" in host.reason
        assert "Restarting" not in host.log


@pytest.mark.parametrize(
    ("first", "broken", "headline", "code"),
    [
        (
            "lose_a_peer()",
            "signal.signal(signal.SIGTERM, lambda *_: abort())",
            f"GPU 1 on algo-2 is broken: {ECC}",
            134,
        ),
        # It never fails by itself: we end it, for the other's error.
        (
            "raise ValueError('NaN')",
            f"neuron_says({HBM!r})",
            f"Neuron device 4 on algo-2 is broken: (FATAL-RT-UNDEFINED-STATE) {HBM}",
            1,
        ),
    ],
    ids=["after its victim", "and hangs"],
)
def test_a_broken_device_is_not_retried(cluster, first, broken, headline, code):
    body = f"""
        if marks.RANK == 3:
            {broken}
        marks.mark("up")
        marks.await_marks("up", 4)
        if marks.RANK == 0:
            {first}
        marks.forever()
    """
    settings = {"max_restarts": 2, "processes_per_host": 2}
    job = cluster.run(script(body), runner=ANY_LAUNCHER, hosts=2, settings=settings)
    expect_broken(job, headline, code)
    assert "rank 3 on algo-2" in job[0].reason


def test_a_broken_device_below_a_launcher_is_not_retried(cluster):
    body = """
        import subprocess
        if "LOCAL_RANK" not in os.environ:
            given = (os.environ | {"LOCAL_RANK": n, "RANK": n, "WORLD_SIZE": "2"} for n in "01")
            ranks = [subprocess.Popen([sys.executable, __file__], env=env) for env in given]
            sys.exit(max([rank.wait() for rank in ranks]))
        import psutil
        marks.mark("up", os.getpid())
        marks.await_marks("up", 2)
        if marks.RANK == 0:
            raise ValueError("NaN")
        while psutil.pid_exists(int((marks.SHARED / "up.0").read_text())):
            time.sleep(0.01)
        raise RuntimeError(ECC)
    """
    job = cluster.run(script(body), settings={"max_restarts": 2})
    expect_broken(job, f"GPU 1 on algo-1 is broken: {ECC}", 1)
    assert "train.py:" in job[0].reason


def test_neurons_timeout_blames_the_absent_rank(cluster):
    body = """
        def load():
            marks.mark("late")
            time.sleep(999)
        if marks.RANK == 2:
            load()
        # Like the runtime's, its frames are not the script's. Only rank 0 has timed out so far.
        exec(compile('''if True:
            marks.mark("late")
            marks.await_marks("late", 3)
            time.sleep(999 * marks.RANK)
            neuron_says("missing collectives status on Neuron Device 0 NC 0, model 0")
            raise RuntimeError("execution failed")''', "<runtime>", "exec"))
    """
    settings = {"processes_per_host": 3}
    reason = cluster.run(script(body), runner=ANY_LAUNCHER, settings=settings).expect(1)[0].reason
    assert reason.startswith(
        "The runtime's timeout ran out: rank 2 did not arrive, and ranks 0-1 wait in a collective"
    )
    assert reason.splitlines()[1].endswith(" in load")


def test_what_is_logged_after_an_exception_makes_no_victim_of_it(cluster):
    body = """
        import atexit
        def at_exit():
            marks.await_marks("go")
            neuron_says("missing collectives status on Neuron Device 0 NC 0, model 0")
        if marks.RANK == 0:
            signal.signal(signal.SIGTERM, lambda *_: (marks.mark("go"), os._exit(0)))
            marks.mark("up")
            marks.forever()
        marks.await_marks("up")
        atexit.register(at_exit)
        raise RuntimeError("shapes do not match")
    """
    settings = {"processes_per_host": 2, "stop_grace": 5}
    job = cluster.run(script(body), runner=ANY_LAUNCHER, settings=settings).expect(1)
    assert job[0].reason.startswith("RuntimeError: shapes do not match\n  rank 1")
    assert "missing collectives status" in job[0].log


def start_on_gpus(cluster, **left_behind):
    """The first attempt fails, and leaves the second GPU changed."""
    body = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            marks.await_marks("go")
            print("ECC error")
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        marks.mark("saw", (marks.SHARED / "freed.0").exists())
    """
    gpus = StandInGpus(cluster.root / "driver", IDLE, IDLE)
    gpus.set(0, used=500)
    job = cluster.start(
        script(body), env=gpus.environ, settings={"max_restarts": 1, "progress": False}
    )
    # One reading counts the GPUs, and the next notes the memory in use. Progress would add more.
    wait_until(lambda: gpus.readings >= 2, job.logs)
    gpus.set(1, **left_behind)
    job.mark("go")
    return job, gpus


@pytest.mark.parametrize("stopped", [False, True])
def test_a_restart_waits_for_the_gpus_memory(cluster, stopped):
    job, gpus = start_on_gpus(cluster, used=70000)
    job[0].wait_for_log("70,000 MiB of the devices' memory is still in use. The restart waits")
    if stopped:
        job.signal()
    else:
        job.mark("freed")
        gpus.set(1, IDLE)
    assert job.expect(143 if stopped else 0).marks("saw") == ({} if stopped else {0: True})
    assert job[0].log.count("still in use") == 1
    assert "nvml" not in job[0].log  # Our reader is not taken for a child of the script.


def test_no_rank_starts_again_on_a_gpu_that_the_driver_has_lost(cluster):
    job, _ = start_on_gpus(cluster, errors={"handle": LOST})
    job.expect(1)
    assert job[0].reason.startswith('GPU 1 on algo-1 is broken: its driver says "GPU is lost".')
    assert "had failed with: RuntimeError: CUDA error: an illegal memory access" in job[0].reason
    assert not job.marks("saw")
