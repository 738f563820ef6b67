"""Several hosts: one cause everywhere, lost and slow hosts, and the process runner's freedom."""

import os
import signal
import subprocess
import sys

import pytest
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER, ENTRYPOINT, STOCK, write_files

from trainlaunch.coordinator.messages import Stop
from trainlaunch.coordinator.transport.connection import Hello, encode
from trainlaunch.job.placement import Placement

WAIT = "import marks\nmarks.mark('up')\nmarks.await_marks('go')"


def test_every_host_names_the_culprit_and_not_a_victim(cluster):
    script = """
        import atexit, marks, torch, torch.distributed as dist
        def load_shard():
            raise ValueError("shard 17 is corrupt")
        atexit.register(marks.mark, "victim")  # By then, a rank has reported its exception.
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            if marks.RANK == 1:
                load_shard()
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            if marks.RANK == 1:
                marks.await_marks("victim")
    """
    job = cluster.prepare(script, runner="torchrun", hosts=3)
    job[0].command = STOCK
    # A day ahead, by every clock that a namespace can shift.
    job[1].command = ["unshare", "--time", "--monotonic=86400", "--boottime=86400", *ENTRYPOINT]
    job.start().expect(1)
    assert len({host.failure for host in job.hosts}) == 1
    assert job[2].reason.startswith(
        "ValueError: shard 17 is corrupt\n  rank 1 on algo-2, train.py:3 in load_shard"
    )
    assert "failed afterwards because" in job[2].reason


def test_one_failure_ends_all_hosts_after_their_handlers(cluster):
    script = """
        import marks, os, signal, sys
        def save(*_):
            marks.mark("saving")
            marks.await_marks("go")
            sys.exit(0)
        if marks.RANK == 0:
            signal.signal(signal.SIGTERM, save)
        marks.mark("up")
        marks.await_marks("up", 4)
        if marks.RANK == 3:
            open("/opt/ml/output/failure", "w").write("In my own words")
            os._exit(42)
        marks.forever()
    """
    job = cluster.start(script, runner="torchrun", hosts=2, ranks=2).wait_for_marks("saving")
    assert [host.code for host in job.hosts] == [None, None]
    job.mark("go")
    for host in job.expect(42).hosts:
        assert host.reason.startswith(
            "In my own words\n\nThe script exited with code 42\n  rank 3 on algo-2"
        )


def test_a_host_that_fails_to_prepare_ends_the_others(cluster):
    job = cluster.prepare(WAIT, runner=ANY_LAUNCHER, hosts=3)
    (job[2].base / "code/train.py").unlink()
    job.start().expect(1)
    assert job[0].reason == job[1].reason == job[2].reason
    assert "train.py" in job[0].reason
    assert "on algo-3" in job[0].reason


@pytest.mark.parametrize("absent", [0, 2], ids=["leader", "follower"])
def test_a_host_that_never_appears_is_named(cluster, absent):
    job = cluster.prepare(WAIT, runner=ANY_LAUNCHER, hosts=3, settings={"join_timeout": 3})
    present = [host.start() for host in job.hosts if host is not job[absent]]
    job.expect(1)
    for host in present:
        assert f"algo-{absent + 1}" in host.reason.partition(" did not join the job within")[0]


def test_names_that_never_resolve_are_named(cluster):
    job = cluster.prepare(WAIT, hosts=3, settings={"join_timeout": 1})
    job.publish_names(["algo-1"])
    reason = job[0].start().wait().reason
    assert reason.startswith(
        "These host names did not resolve within join_timeout (1 s): algo-2, a"
    )


def test_a_name_that_comes_late_is_waited_for(cluster):
    job = cluster.prepare("pass", runner=ANY_LAUNCHER, hosts=2, settings={"host_timeout": 3})
    job.publish_names(["algo-1"])
    job.start()
    job[0].wait_for_log("Waiting for these names to resolve: algo-2")
    job.publish_names(["algo-1", "algo-2"])
    job.expect(0)


def test_a_slow_host_is_waited_for(cluster):
    """Its install takes longer than either timeout."""
    setup = """
        import runpy, setuptools
        marks = runpy.run_path("marks.py")
        marks["mark"]("installing"), marks["await_marks"]("go")
        setuptools.setup(name="slow", py_modules=[])
    """
    env = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_TARGET": "/opt/ml/packages"}
    timeouts = {"host_timeout": 3, "join_timeout": 4}
    job = cluster.prepare("pass", runner=ANY_LAUNCHER, hosts=2, env=env, settings=timeouts)
    write_files(job[1].base / "code", {"setup.py": setup})
    job.start().wait_for_marks("installing")
    with pytest.raises(subprocess.TimeoutExpired):
        job[0].process.wait(max(timeouts.values()) + 1)
    job.mark("go")
    job.expect(0)


@pytest.mark.parametrize("cut", [0, in_full(2)], ids=["leader", "follower"])
def test_a_host_whose_link_goes_down_is_named(cluster, cut):
    job = cluster.start(WAIT, runner="torchrun", hosts=3, settings={"host_timeout": 3})
    job.wait_for_marks("up", 3).network.cut(job[cut].name)
    for host in job.expect(1).hosts:
        if host is not job[cut]:
            assert host.reason.startswith(f"Lost the host {job[cut].name}: it was silent")


def test_a_killed_host_is_named_at_once(cluster):
    job = cluster.start(WAIT, runner="torchrun", hosts=2).wait_for_marks("up", 2)
    job[1].signal(signal.SIGKILL)
    assert job[0].wait().code == 1
    assert job[0].reason.startswith("Lost the host algo-2: its supervisor ended without a word")


def test_a_blocked_log_stops_no_heartbeat(cluster):
    script = """
        import marks, sys, time
        if marks.RANK == 0:
            marks.await_marks("up")
            time.sleep(6)  # Twice host_timeout.
            marks.mark("outlasted")
        else:
            marks.mark("up")
            sys.stdout.write("x" * 10_000_000)
    """
    job = cluster.prepare(script, runner=ANY_LAUNCHER, hosts=2, settings={"host_timeout": 3})
    readable, writable = os.pipe()
    job[0].start()
    job[1].start(stdout=writable)
    os.close(writable)
    job.wait_for_marks("outlasted")
    with open(readable, "rb") as log:
        assert len(log.read()) == 10_000_000
    job.expect(0)


def knock(namespace, address, payload):
    """Send bytes to the control port, and return the answer."""
    program = f"""
import socket, sys, time
while True:
    try:
        link = socket.create_connection(({address!r}, {Placement().control_port}))
        break
    except ConnectionRefusedError:
        time.sleep(0.02)
try:
    link.sendall(sys.stdin.buffer.read())
    sys.stdout.buffer.write(link.recv(4096))
except ConnectionError:
    pass
"""
    command = [*namespace.enter, sys.executable, "-c", program]
    return subprocess.run(
        command, input=payload, capture_output=True, check=True, timeout=60
    ).stdout


def test_strangers_and_garbage_change_nothing(cluster):
    job = cluster.prepare(WAIT, runner=ANY_LAUNCHER, hosts=2)
    stranger, peer = job.network.add("stranger"), job[1].namespace
    leader = job.network.addresses["algo-1"]
    stop = encode(Stop("an intruder"))
    impostor = encode(Hello("test-job", "algo-2")) + stop
    job[0].start()
    for origin, payload in [
        (stranger, impostor),
        (peer, encode(Hello("another-job", "algo-2")) + stop),
        (peer, stop),
        (peer, b"GET / HTTP/1.1\r\n\r\n"),
        (peer, b"\0\0\0\5[[[[["),
        (peer, encode(Hello("test-job", "algo-2" + " " * 10_000_000))),
    ]:
        assert knock(origin, leader, payload) == b""
    job[1].start()
    job.wait_for_marks("up", 2)
    assert knock(peer, leader, impostor) == b""
    job.mark("go")
    job.expect(0)
    assert "intruder" not in job[0].log


def test_under_the_process_runner_each_host_exits_with_its_script(cluster):
    script = f"import marks, sys\nif marks.RANK != 1:\n    sys.exit(marks.RANK * 3)\n{WAIT}"
    job = cluster.start(script, hosts=3, settings={"host_timeout": 1})
    assert (job[0].wait().code, job[2].wait().code) == (0, 6)
    job.wait_for_marks("up").mark("go")
    assert job[1].wait().code == 0


def test_under_the_process_runner_a_host_reports_the_cause_behind_its_own(cluster):
    script = """
        import marks
        if marks.RANK == 1:
            raise KeyError("the cause")
        marks.await_marks("go")
        raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
    """
    job = cluster.prepare(script, hosts=3)
    job[0].start()
    job[2].start()
    job[1].command = [
        "sh",
        "-c",
        'until [ -e /opt/ml/checkpoints/late.0 ]; do sleep .05; done; "$@"',
    ]
    job[1].command += ["-", *ENTRYPOINT]
    job[1].start()
    for host in (job[0], job[2]):
        host.wait_for_log("command:")
    job.mark("late")
    job[2].wait_for_log("Another host has failed: KeyError: 'the cause'")
    job.mark("go")
    for host in job.expect(1).hosts:
        assert host.reason.startswith("KeyError: 'the cause'\n  rank 1 on algo-2")


@pytest.mark.parametrize("slow", [0, 1])
def test_in_local_mode_a_finished_host_waits_for_its_peers(cluster, slow):
    script = f"import marks\nif marks.RANK == {slow}:\n    marks.await_marks('go')"
    job = cluster.start(script, hosts=2, resources={"current_instance_type": "local"})
    job[1 - slow].wait_for_log("Waiting for the other hosts")
    assert job[1 - slow].code is None
    job.mark("go")
    job.expect(0)
