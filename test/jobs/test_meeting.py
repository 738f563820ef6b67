"""Hosts under `trainlaunch torchrun` that cannot meet, and what each can tell alone."""

import json
import shlex
import subprocess

import pytest
from harness import dropin, wait_until
from harness.cases import in_full
from harness.cluster import BIN

LOGS = "--log-dir=/opt/ml/checkpoints/logs"
JOIN = "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()"


def c10d(endpoint):
    return "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"


def with_own_name_on_loopback(job, host):
    """Debian writes such a line."""
    others = (job.root / "hosts").read_text().splitlines(keepends=True)
    own = job.root / f"hosts.{host.name}"
    own.write_text(f"127.0.1.1 {host.name}\n" + "".join(it for it in others if host.name not in it))
    host.setup.append(f"mount --bind {own} /etc/hosts")


def address_of(job, name):
    lines = (job.root / "hosts").read_text().splitlines()
    return next(line.split()[0] for line in lines if name in line.split())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (c10d("algo-9"), "warning: Waiting for the other hosts at algo-9:29400. The name algo-9"),
        in_full(c10d("192.0.2.1:1234"), "This host cannot reach 192.0.2.1 ("),
        in_full(c10d("localhost"), "localhost is a loopback address"),
        in_full(c10d("algo-1"), "The port is open, and not all hosts have come."),
        in_full(("--master-addr=algo-1", "--node-rank=1"), "Give --node-rank=0 to the host"),
    ],
)
def test_a_host_says_why_it_waits(cluster, options, said):
    host = dropin.prepare(cluster, JOIN, *options, hosts=2)[0].start()
    host.wait_for_log(said)
    assert host.code is None


def status(job):
    logs = job.shared / "logs"
    done = subprocess.run([BIN / "trainlaunch", "status", "--json", logs], capture_output=True)
    return json.loads(done.stdout or "{}")


def test_status_shows_a_job_whose_hosts_do_not_meet(cluster):
    job = dropin.prepare(cluster, JOIN, *c10d("algo-9"), LOGS, hosts=2)
    host = job[0].start()
    wait_until(lambda: "algo-9 does not resolve" in status(job).get("message", ""))
    assert status(job)["state"] == "running"
    host.signal()
    job.expect(143)
    assert status(job)["state"] == "stopped"


def test_a_host_that_is_early_gets_no_warning_and_waits(cluster):
    job = dropin.prepare(cluster, JOIN, *c10d("algo-2"), LOGS, hosts=2)
    job[1].setup.append("until [ -e /opt/ml/checkpoints/go.0 ]; do sleep 0.1; done")
    job.start()[0].wait_for_log("algo-2 refuses the connection, so its torchrun has not started")
    wait_until(lambda: status(job).get("message") == "Waiting for the other hosts.")
    job.mark("go")
    assert "trainlaunch: warning" not in job.expect(0)[0].log
    assert len(list(job.shared.glob("logs/*/trainlaunch"))) == 1
    assert (status(job)["state"], len(status(job)["hosts"])) == ("succeeded", 2)


@pytest.mark.full
def test_nodes_on_one_machine_may_start_in_any_order(cluster):
    job = dropin.prepare(cluster, JOIN, "--nnodes=2")
    host = job[0]
    first = shlex.join([*host.command[:2], "--node-rank=0", *host.command[2:]])
    host.command.insert(2, "--node-rank=1")
    late = "until [ -e /opt/ml/checkpoints/go.0 ]; do sleep 0.1; done"
    host.setup.append(f"({late}; cd {host.cwd}; {first}) &")
    job.start()[0].wait_for_log("127.0.0.1 is a loopback address")
    job.mark("go")
    assert "trainlaunch: warning" not in job.expect(0)[0].log


@pytest.mark.full
def test_an_endpoint_that_torchrun_does_not_know_as_its_own(cluster):
    job = dropin.prepare(cluster, JOIN, "--rdzv-conf=read_timeout=8", hosts=2)
    job[0].command[2:2] = c10d(address_of(job, "algo-1"))
    with_own_name_on_loopback(job, job[0])
    job[0].start()
    reason = dropin.last_words(job.expect(1)[0])
    assert "is this host itself, but nobody here has opened the store" in reason
    assert "is_host=1" in reason
    assert "timed out" in reason  # This is the inner exception.


def test_a_port_that_another_job_has(cluster):
    job = dropin.prepare(cluster, JOIN, "--master-addr=algo-1", "--master-port=29511", LOGS)
    job[0].setup += [
        "python -m http.server 29511 > /dev/null 2>&1 &",
        "until bash -c ': > /dev/tcp/127.0.0.1/29511' 2> /dev/null; do sleep 0.1; done",
    ]
    log = job.start().expect(1)[0].log
    assert "Port 29511 of this host was in use before this job began" in log
    assert "another --master-port" in log
    assert "Port 29511 of this host was in use" in status(job)["message"]


@pytest.mark.full
def test_a_host_does_not_join_another_jobs_store(cluster):
    script = "import marks\nmarks.mark('up')\nmarks.await_marks('go')"
    job = dropin.prepare(cluster, script, "--master-addr=algo-1", hosts=2)
    for rank, host in enumerate(job.hosts):
        host.command.insert(2, f"--node-rank={rank}")
    late = "until [ -e /opt/ml/checkpoints/up.1 ]; do sleep 0.1; done"
    job[1].setup.append(f"({late}; cd {job[1].cwd}; {shlex.join(job[1].command)}) &")
    job.start()[1].wait_for_log("The hosts of this store have met already")
    job.mark("go")
    job.expect(0)


@pytest.mark.full
def test_a_leader_whose_name_the_others_do_not_know(cluster):
    job = dropin.prepare(cluster, "pass", *dropin.C10D, hosts=2)
    (own := job.root / "own-hosts").write_text(f"{address_of(job, 'algo-2')} algo-2\n")
    job[1].setup.append(f"mount --bind {own} /etc/hosts")
    job.start()[1].wait_for_log("the name algo-1 does not resolve here")


def test_hosts_whose_own_names_are_loopback_addresses(cluster):
    job = dropin.prepare(cluster, JOIN, *dropin.C10D, "--max-restarts=2", hosts=2)
    for host in job.hosts:
        with_own_name_on_loopback(job, host)
    for host in job.start().expect(1).hosts:
        assert "own name resolves to the loopback address 127.0.1.1" in dropin.last_words(host)
        assert "Set GLOO_SOCKET_IFNAME" in host.log
        assert "Restarting" not in host.log
