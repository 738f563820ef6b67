"""Hangs are explained, and what only looks like one is left alone."""

import sys
import textwrap

import pytest
from harness import stalls
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER
from harness.gpus import COMPUTING, IDLE, MIG, WAITING, StandInGpus
from harness.waiting import wait_until

START = """\
import ctypes, datetime, os, signal, socket, subprocess, sys, threading, time
import backend, marks, torch, torch.distributed as dist
def join(**options):
    dist.init_process_group(backend.NAME, **options)
    dist.barrier()
def step(**options):
    dist.all_reduce(backend.ones(4), **options), backend.finish()
"""
OFFSET = START.count("\n")


def run(cluster, body, hosts=2, ranks=1, runner=ANY_LAUNCHER, settings=None, **options):
    settings = {"hang_timeout": 3} if settings is None else settings
    script = START + textwrap.dedent(body).lstrip()
    return cluster.start(
        script, runner=runner, hosts=hosts, ranks=ranks, settings=settings, **options
    )


def line(number):
    return f"train.py:{OFFSET + number}"


def reason_everywhere(job, code=1):
    job.expect(code)
    assert len({host.failure for host in job.hosts}) == 1
    return job[0].reason


@pytest.mark.parametrize("runner", [in_full("torchrun"), "mpi"])
@pytest.mark.any_backend
def test_a_sleeping_rank_is_named_though_the_others_log(cluster, runner):
    body = """
        def read_batch():
            time.sleep(999)
        def chatter():
            while True:
                print("still waiting")
                time.sleep(0.2)
        signal.signal(signal.SIGTERM, lambda *_: None)
        join()
        if marks.RANK == 2:
            read_batch()
        threading.Thread(target=chatter, daemon=True).start()
        step()
    """
    settings = {"hang_timeout": 3, "stop_grace": 2}
    reason = reason_everywhere(run(cluster, body, ranks=2, runner=runner, settings=settings))
    assert reason.startswith(
        "No progress for 3 s: rank 2 did not arrive, and ranks 0-1, 3 wait in all_reduce #2 at "
        f"train.py:7 in step.\n  rank 2 on algo-2, {line(2)} in read_batch"
    )
    assert "Ranks 0-1, 3 on algo-1, algo-2 (waiting)" in reason


@pytest.mark.parametrize(
    ("stuck", "note"),
    [
        ("ctypes.PyDLL(None).system(b'sleep 999')", "holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP) or threading.Event().wait()", "is stopped"),
    ],
    ids=["gil", "stopped"],
)
@pytest.mark.any_backend
def test_a_rank_that_cannot_answer(cluster, stuck, note):
    body = f"def stall():\n    {stuck}\njoin()\nif marks.RANK:\n    stall()\nstep()"
    reason = reason_everywhere(run(cluster, body, settings={"hang_timeout": 3, "stop_grace": 2}))
    assert f"rank 1 on algo-2, {line(2)} in stall" in reason
    assert note in reason


@pytest.mark.full
@pytest.mark.any_backend
def test_a_rank_that_is_stopped_inside_a_collective(cluster):
    body = """
        join()
        if marks.RANK:
            dist.all_reduce(backend.ones(4), async_op=True)
            marks.mark("inside")
        else:
            marks.await_marks("stopped")
            step()
        time.sleep(999)
    """
    job = run(cluster, body)
    job.wait_for_marks("inside")
    job[1].only_rank().suspend()
    job.mark("stopped")
    reason = reason_everywhere(job)
    assert reason.startswith("No progress for 3 s: rank 1 is stopped")
    assert "\n  rank 1 on algo-2, " in reason


@pytest.mark.any_backend
def test_a_stuck_data_loader_worker(cluster):
    body = """
        class Shards(list):
            def __getitem__(self, index):
                time.sleep(999 * marks.RANK)
                return index
        join()
        for batch in torch.utils.data.DataLoader(Shards([0, 1]), num_workers=2):
            step()
    """
    reason = reason_everywhere(run(cluster, body))
    assert f"rank 1 on algo-2, {line(6)} in <module>" in reason
    assert f"One of its workers is at {line(3)} in __getitem__." in reason


@pytest.mark.any_backend
def test_a_rank_that_left_early(cluster, backend):
    body = """
        join()
        if marks.RANK:  # Its exit takes longer than the leader waits.
            __import__("atexit").register(time.sleep, 4)
            sys.exit(dist.destroy_process_group())
        step()
    """
    reason = reason_everywhere(
        run(cluster, body, runner="torchrun", settings={}), backend.victims_code
    )
    assert "rank 1 did not arrive, and rank 0 waits in all_reduce #2" in reason
    assert "rank 1 on algo-2\n  It has already exited, with code 0." in reason


@pytest.mark.any_backend
def test_a_rank_that_never_joins(cluster, backend):
    body = "lock = threading.Lock()\nif marks.RANK:\n    lock.acquire(), lock.acquire()\njoin()"
    reason = reason_everywhere(run(cluster, body))
    # NCCL's ranks meet only in their first collective.
    call = backend.pick(gloo="init_process_group", nccl="barrier")
    assert f"rank 1 did not arrive, and rank 0 waits in {call}" in reason
    assert f"rank 1 on algo-2, {line(3)}" in reason


@pytest.mark.full
@pytest.mark.any_backend
def test_the_root_of_a_chain_of_groups(cluster):
    body = """
        join()
        front, back = dist.new_group([0, 1]), dist.new_group([1, 2])
        for group in [front, back][max(0, marks.RANK - 1) : marks.RANK + 1]:
            step(group=group)  # NCCL sets a group up in its first collective.
        if marks.RANK == 2:
            time.sleep(999)
        if marks.RANK == 1:
            step(group=back)
        step(group=front)
    """
    reason = reason_everywhere(run(cluster, body, hosts=3))
    assert "rank 2 did not arrive, and rank 1 waits in all_reduce #2 of group 2" in reason


@pytest.mark.any_backend
def test_torchs_own_timeout_gets_the_same_diagnosis(cluster, backend):
    body = """
        join()
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=5))
        step(group=hasty)  # NCCL's watchdog does not time the first, which sets the group up.
        if marks.RANK:
            time.sleep(999)
        step(group=hasty)
    """
    reason = reason_everywhere(run(cluster, body, settings={}), backend.victims_code)
    assert reason.startswith("torch's own timeout ran out: rank 1 did not arrive, and rank 0 waits")
    assert f"rank 1 on algo-2, {line(5)}" in reason


@pytest.mark.full
def test_without_the_setting_a_hang_is_explained_once_and_the_job_runs_on(cluster):
    sooner = (
        "from trainlaunch import cli; import trainlaunch.job.settings as s; s._EXPLAIN_AFTER = 2"
    )
    body = "signal.signal(10, print)\njoin()\nif marks.RANK:\n    signal.pause()\nstep()"
    job = run(
        cluster, body, settings={}, command=[sys.executable, "-c", f"{sooner}; cli.main()", "train"]
    )
    for host in job.hosts:
        host.wait_for_log("warning: No progress for 2 s: rank 1 did not arrive")
    job[1].signal(10)
    assert job.expect(0)[0].log.count("No progress") == 1


@pytest.mark.any_backend
def test_work_of_any_kind_is_no_hang(cluster):
    body = """
        def compute():
            sum(range(100_000))
        def write():
            marks.mark("note", "x" * 60_000), time.sleep(0.3)
        def download():
            near.sendall(bytes(30_000)), far.recv(30_000, socket.MSG_WAITALL), time.sleep(0.3)
        def delegate():
            spin = f"import time\\nwhile time.monotonic() < {end}: 0"
            subprocess.run([sys.executable, "-c", spin])
        server = socket.create_server(("127.0.0.1", 0))
        near, far = socket.create_connection(server.getsockname()), server.accept()[0]
        join()
        for work in (compute, write, download, delegate):
            end = time.monotonic() + 4
            while marks.RANK and time.monotonic() < end:
                work()
            step()
        late = dist.all_reduce(backend.ones(1), async_op=True) if not marks.RANK else None
        end = time.monotonic() + 4
        while not marks.RANK and time.monotonic() < end:
            compute()
        late.wait() if late else (signal.signal(14, print), signal.alarm(5), signal.pause())
        late or dist.all_reduce(backend.ones(1))
        backend.finish()
        dist.destroy_process_group()
    """
    job = run(cluster, body, settings={"hang_timeout": 2}).expect(0)
    assert "No progress" not in job[0].log


def test_ranks_that_spin_in_mpi_get_a_warning_and_no_kill(cluster):
    script = """
        import marks, signal
        from mpi4py import MPI
        signal.signal(signal.SIGUSR1, print)
        if marks.RANK == 1:
            signal.pause()
        MPI.COMM_WORLD.Barrier()
    """
    job = cluster.start(
        script, runner="mpi", hosts=2, settings={"hang_timeout": 2}, command=stalls.sooner()
    )
    job[0].wait_for_log("The job runs on, as a rank is busy")
    assert "Rank 1 on algo-2\n    train.py:5 in <module>" in job[0].log
    job[1].signal(10)
    job.expect(0)


@pytest.mark.parametrize(
    ("gpu", "code"),
    [(IDLE, 1), (COMPUTING, 0), (WAITING, 0), (MIG, 0)],
    ids=["idle", "computing", "waiting", "mig"],
)
def test_a_gpu_that_works_or_cannot_be_read_ends_nothing(cluster, tmp_path, gpu, code):
    gpus = StandInGpus(tmp_path / "driver", gpu)
    script = "import marks, signal\nsignal.signal(10, print)\nmarks.mark('up')\nsignal.pause()"
    job = cluster.start(script, env=gpus.environ, settings={"hang_timeout": 1}).wait_for_marks("up")
    if not code:
        wait_until(lambda: gpus.readings > 16, job.logs)
        job.signal(10)
        assert "progress" not in job[0].log
        assert job[0].log.count("load cannot be read") == (gpu == MIG)
    job.expect(code)


@pytest.mark.any_backend
def test_collectives_that_complete_prove_a_silent_host_alive(cluster):
    body = """
        join()
        marks.mark("up")
        marks.await_marks("go")
        for _ in range(90):
            step(), time.sleep(0.1)
        marks.mark("trained")
        marks.await_marks("end")
    """
    job = run(cluster, body, settings={"host_timeout": 4}).wait_for_marks("up", 2)
    rules = "add table t; add chain t c { type filter hook input priority 0; }; "
    job[0].namespace.run("nft", rules + "add rule t c tcp dport 27183 drop")
    job.mark("go")
    job.wait_for_marks("trained", 2)
    assert job.expect(1)[0].reason.startswith("Lost the host algo-2")


@pytest.mark.full
def test_a_recorder_that_moved_costs_only_detail(cluster):
    body = """
        torch._C._distributed_c10d._dump_fr_trace_json = None
        torch._C._distributed_c10d._dump_fr_trace = None
        join()
        marks.forever() if marks.RANK else step()
    """
    job = run(cluster, body)
    assert "rank 1 did not arrive, and rank 0 waits in all_reduce at" in reason_everywhere(job)
    assert job[0].log.count("from stacks alone") == 1
