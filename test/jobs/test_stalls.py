"""A hang is no progress and no rank busy, whatever ticks beside it."""

import re
import textwrap

import pytest
from harness import stalls
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER
from harness.waiting import wait_until

TIMEOUT = 2
TICKING = "import stall_kinds\nfor tick in stall_kinds.TICKERS.values():\n    tick()\n"
STEPPING = """\
import backend, marks, signal, stall_kinds, time, torch, torch.distributed as dist
dist.init_process_group(backend.NAME)
weights = backend.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.1)
def train(steps):
    for _ in range(steps):
        dist.all_reduce(backend.ones(1)), backend.finish()
        optimizer.step()
stall_kinds.metrics_file(), stall_kinds.monitor()
"""


def start_each(cluster, scripts):
    """Side by side, as they mostly wait."""
    settings = {"hang_timeout": TIMEOUT, "stop_grace": 0, "linger": 0}
    return {
        name: stalls.with_server(cluster.prepare(script, settings=settings)).start()
        for name, script in scripts.items()
    }


def start_stepping(cluster, body, busy=300, **options):
    options["command"] = stalls.sooner(busy)
    options["files"] = {stalls.PATH.name: stalls.PATH.read_bytes()}
    return cluster.start(STEPPING + textwrap.dedent(body), **options)


@pytest.mark.parametrize("part", [0, in_full(1)])
def test_a_busy_rank_is_neither_ended_nor_warned_of(cluster, part):
    script = "import stall_kinds\nstall_kinds.WORKS[{!r}]({})"
    scripts = {name: script.format(name, 3 * TIMEOUT) for name in stalls.WORKS[part::2]}
    jobs = start_each(cluster, scripts)
    logs = {name: job.wait()[0].log for name, job in jobs.items()}
    assert {
        name: log for name, log in logs.items() if jobs[name][0].code or "progress" in log
    } == {}


def test_a_hang_of_any_kind_is_ended_beside_all_that_ticks(cluster):
    scripts = {name: f"{TICKING}stall_kinds.{name}()" for name in stalls.HANGS}
    jobs = start_each(cluster, scripts)
    for name, job in jobs.items():
        reason = job.expect(1)[0].reason
        assert reason.startswith(f"No progress for {TIMEOUT} s: rank 0 is at stall_kinds.py:")
        assert any(f"rank 0 on algo-1, {place}" in reason for place in stalls.places(name))
        assert "recovered" not in job[0].log
    for name in ("stuck_thread", "stuck_pool"):
        workers = re.findall(r"One of its workers is at (.*? in \w+)", jobs[name][0].reason)
        assert workers == stalls.places("sleep")


def test_looking_into_a_stalled_rank_changes_nothing_for_it(cluster):
    script = """
        import gc, marks, sys, threading, weakref
        class Told(Exception):
            def __str__(self):
                threads.add(threading.get_ident())
                return "told"
        def stand_still(batch):
            try:
                raise Told("at ease")
            except Told:
                marks.await_marks("explained")
            return weakref.ref(batch)
        gc.disable()
        threads, modules = set(), set(sys.modules)
        assert stand_still(Told())() is None
        assert (threads, set(sys.modules), gc.isenabled()) == (set(), modules, False)
    """
    job = cluster.start(script, command=stalls.sooner())
    job[0].wait_for_log("Rank 0 was handling Told: at ease")
    job.mark("explained")
    job.expect(0)


def test_without_the_probe_output_counts_as_work(cluster):
    script = """
        import time
        for step in range(12):
            print("step", step, flush=True)
            time.sleep(0.4)
        time.sleep(999)
    """
    host = cluster.run(script, settings={"hang_timeout": TIMEOUT, "probe": False}).expect(1)[0]
    assert "step 11" in host.log
    assert host.reason.startswith(f"No progress for {TIMEOUT} s")


@pytest.mark.any_backend
def test_with_no_setting_each_stall_is_explained_and_so_is_its_end(cluster):
    body = """
        def wait_for_data():
            signal.pause()
        def spin():
            while not woken:
                sum(range(1000))
        woken = []
        signal.signal(signal.SIGUSR1, lambda *_: woken.append(True))
        for stall in (wait_for_data, spin):
            train(25)
            woken.clear()
            if marks.RANK:
                stall()
        train(25)
        marks.await_marks("end")
    """
    job = start_stepping(cluster, body, busy=6, hosts=2, runner=ANY_LAUNCHER)
    job[0].wait_for_log(
        "No progress for 2 s: rank 1 did not arrive, and rank 0 waits in all_reduce"
    )
    job[1].signal(10)
    job[0].wait_for_log("The job has recovered: progress has resumed after")
    job[0].wait_for_log(" in spin\n")
    job[1].signal(10)

    def since_first_stall(host):
        """On a crowded machine, the imports before it may be explained too."""
        return host.log[host.log.index("No progress for 2 s: rank 1") :]

    wait_until(lambda: since_first_stall(job[0]).count("has recovered") == 2, job.logs)
    job.mark("end")
    for host in job.expect(0).hosts:
        assert "rank 1 on algo-2, train.py:12 in wait_for_data" in host.log
        assert re.search(r"No visible progress for \d+ s.*\n.* in spin\n", host.log)
        assert since_first_stall(host).count("rank 1 did not arrive") == 2


def test_a_job_that_is_stopped_in_a_stall_says_so_at_its_end(cluster):
    body = "train(25)\nstall_kinds.sleep() if marks.RANK else train(1)"
    job = start_stepping(cluster, body, hosts=2, runner=ANY_LAUNCHER)
    job[0].wait_for_log("No progress for 2 s: rank 1 did not arrive")
    job.signal()
    assert "stalled before the stop. No progress for 2 s: rank 1 did not" in job.wait()[0].reason


@pytest.mark.any_backend
def test_auto_explains_a_hang_and_later_ends_it(cluster):
    body = """
        train(25)
        for batch in torch.utils.data.DataLoader(range(16)):
            time.sleep(0.25)
        stall_kinds.sleep() if marks.RANK else train(1)
    """
    job = start_stepping(
        cluster, body, ranks=2, runner="torchrun", settings={"hang_timeout": "auto"}
    )
    host = job.expect(1)[0]
    assert "as hang_timeout has not ended it" in host.log
    assert host.log.count("warning: No ") == 1, "an evaluation was taken for a stall"
    assert "rank 1 did not arrive" in host.reason
    assert f"rank 1 on algo-1, {stalls.places('sleep')[0]}" in host.reason


@pytest.mark.full
def test_a_slow_collective_and_a_slow_write_beside_one_are_not_ended(cluster):
    body = """
        dist.all_reduce(torch.ones(400_000))
        dist.barrier()
        late = None if marks.RANK else dist.all_reduce(torch.ones(1), async_op=True)
        if marks.RANK:
            signal.signal(signal.SIGALRM, print), signal.alarm(5), signal.pause()
            dist.all_reduce(torch.ones(1))
        else:
            stall_kinds.save(6), late.wait()
    """
    job = cluster.prepare(
        STEPPING + textwrap.dedent(body), hosts=2, runner=ANY_LAUNCHER, settings={"hang_timeout": 2}
    )
    limit = "tc qdisc add dev eth0 root tbf rate 2mbit burst 16kb latency 1s"
    job[0].setup.append(limit)
    assert "No progress" not in stalls.with_server(job).start().expect(0)[0].log
