"""The preflight, on healthy clusters and on broken ones."""

import os
import re
import subprocess
import sys

import pytest
import torch
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER, BIN, SCALAR_INDUCTOR, environment, write_files
from harness.waiting import wait_until

SCRIPT = "print('trained')"
OPERATIONS = ["all_to_all", "all_gather", "broadcast", "reduce_scatter", "all_reduce"]


@pytest.fixture(autouse=True)
def preflight_on(cluster):
    cluster.settings = {"preflight": True}


def firewall(host, rule):
    rules = f"table ip test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
    host.namespace.run("nft", "-f", "-", input=rules)


def in_ranks_of(host, code):
    """Stands in for broken hardware: Python runs this as each rank on the host starts."""
    guard = "import os\nif 'LOCAL_RANK' in os.environ:\n"
    write_files(host.base / "code", {"sitecustomize.py": guard + code})


def table(log, backend="gloo"):
    size = {"gloo": 4, "nccl": 64}[backend]
    rows = re.findall(rf"(\w+) +{backend} +([\d,]+) us +{size} MiB +([\d.]+) GB/s", log)
    assert all(latency != "0" for _, latency, _ in rows)
    return {operation: float(bandwidth) for operation, _, bandwidth in rows}


def warnings(job):
    return re.findall(r"warning: (.*)", job[0].log)


def failed(job):
    """The reason, which all hosts must share. The script must not have started."""
    job.expect(1)
    assert not any(host.stdout for host in job.hosts)
    (reason,) = {host.reason for host in job.hosts}
    return reason


def test_a_healthy_cluster_gets_one_table_and_trains(cluster):
    job = cluster.prepare(SCRIPT, hosts=2, ranks=2, runner="torchrun", hyperparameters={"lr": 1})
    efa = "/sys/class/infiniband/rdmap0"
    job[1].setup += [
        "mount -t tmpfs tmpfs /sys/class",
        f"mkdir -p {efa}/device {efa}/ports/1/hw_counters /sys/class/efa",
        f"ln -s /sys/class/efa {efa}/device/driver",
        f"echo 4096 > {efa}/ports/1/hw_counters/tx_bytes",
    ]
    job.start().expect(0)
    assert [host.stdout for host in job.hosts] == [b"trained\n" * 2] * 2
    assert "The preflight passed: 4 rank(s) on 2 host(s)." in job[0].log
    assert list(table(job[0].log)) == OPERATIONS
    assert not table(job[1].log)
    for host in job.hosts:
        assert re.findall("Starting the (.*).", host.log) == [
            "network check",
            "preflight",
            "script",
        ]
    (warning,) = warnings(job)
    assert warning.startswith("EFA is present but unused on algo-2:")


@pytest.mark.parametrize("runner", ["process", in_full("mpi")])
@pytest.mark.any_backend
def test_other_runners_are_tested_across_hosts(cluster, backend, runner):
    job = cluster.run(SCRIPT, hosts=2, runner=runner).expect(0)
    assert [host.stdout for host in job.hosts] == [b"trained\n"] * 2
    assert "The preflight passed: 2 rank(s) on 2 host(s)." in job[0].log
    assert list(table(job[0].log, backend.name)) == OPERATIONS


@pytest.mark.parametrize("runner", [ANY_LAUNCHER, "process"])
def test_a_blocked_link_between_two_followers_is_named(cluster, runner):
    job = cluster.prepare(SCRIPT, hosts=3, runner=runner)
    firewall(job[2], f"ip saddr {job.network.addresses['algo-2']} tcp flags == syn reject")
    assert failed(job.start()).startswith(
        "The network check failed. There is no link between algo-2 and algo-3 "
        "(algo-2 to algo-3: Connection refused).\n  on algo-2\n  Check that the security group"
    )


def test_a_host_that_drops_large_packets_is_named(cluster):
    job = cluster.prepare(SCRIPT, hosts=4, runner=ANY_LAUNCHER)
    firewall(job[2], f"ip saddr != {job.network.addresses['algo-1']} meta length > 1000 drop")
    reason = failed(job.start())
    assert reason.startswith("The network check failed. algo-3 is cut off from algo-2, algo-4 (")
    assert "no answer in 10 s).\n  on algo-3\n" in reason


def test_a_blocked_master_port_names_the_host_that_cannot_reach_it(cluster):
    job = cluster.prepare(SCRIPT, hosts=3, runner="torchrun", settings={"preflight_timeout": 4})
    firewall(job[0], f"ip saddr {job.network.addresses['algo-3']} tcp dport 7777 drop")
    assert failed(job.start()).startswith(
        "The network check failed. algo-3 did not reach algo-1 on MASTER_PORT 7777 within 4 s.\n"
        "  on algo-3\n"
    )


@pytest.mark.full
def test_a_slowed_host_is_a_warning(cluster):
    job = cluster.prepare(SCRIPT, hosts=3, runner=ANY_LAUNCHER)
    limit = "qdisc add dev eth0 root tbf rate 80mbit burst 128k latency 1s"
    job[1].namespace.run("tc", *limit.split())
    job.start().expect(0)
    (warning,) = warnings(job)
    speed = re.match(r"The host algo-2 is slow: at most ([\d.]+) GB/s with 2 of the 2", warning)[1]
    assert float(speed) < 0.011  # The limit, and the burst.


@pytest.mark.full
def test_a_slowed_link_is_a_warning(cluster):
    job = cluster.prepare(SCRIPT, hosts=3, runner=ANY_LAUNCHER)
    far = job.network.addresses["algo-3"]
    commands = f"""
        qdisc add dev eth0 root handle 1: htb
        class add dev eth0 parent 1: classid 1:1 htb rate 80mbit quantum 1500
        filter add dev eth0 protocol ip u32 match ip dst {far} flowid 1:1
    """.strip()
    job[1].namespace.run("tc", "-batch", "-", input=f"{commands}\n")
    job.start().expect(0)
    (warning,) = warnings(job)
    assert warning.startswith("The link between algo-2 and algo-3 is slow")


@pytest.mark.full
@pytest.mark.any_backend
def test_a_busy_host_is_not_a_slow_one(cluster, backend):
    # The loops never end, and would be waited for as busy children.
    job = cluster.prepare(SCRIPT, hosts=3, runner=ANY_LAUNCHER, settings={"linger": 1})
    in_ranks_of(
        job[1],
        "    import subprocess, torch\n"
        "    for _ in range(2):\n"
        "        subprocess.Popen(['sh', '-c', 'while :; do :; done'], stdout=-3, stderr=-3)\n",
    )
    job.start().expect(0)
    assert list(table(job[0].log, backend.name)) == OPERATIONS
    # The tests keep NCCL to sockets, also on a machine that has EFA.
    fair = backend.pick(gloo=(), nccl=("EFA is present but unused",))
    assert [warning for warning in warnings(job) if not warning.startswith(fair)] == []


@pytest.mark.any_backend
def test_a_wrong_value_names_its_sender_and_not_its_receivers(cluster, backend):
    job = cluster.prepare(SCRIPT, hosts=2, runner=ANY_LAUNCHER)
    in_ranks_of(
        job[1],
        "    import torch.distributed as dist\n"
        "    real = getattr(dist, 'all_gather_single', dist.all_gather_into_tensor)\n"
        "    def spoil(result, own, group):\n"
        f"        if own.is_{backend.pick(gloo='cpu', nccl='cuda')}:\n"
        "            own[1000:1001] = 0.5\n"
        "        real(result, own, group=group)\n"
        "    dist.all_gather_single = spoil\n",
    )
    reason = failed(job.start())
    assert reason.startswith(
        f"The preflight failed. all_gather on {backend.name} gave wrong values (rank 0 "
    )
    assert "got 0.5 for " in reason
    assert "All of them came from rank 1.\n  rank 1 on algo-2\n" in reason


@pytest.mark.full
def test_a_missing_gpu_fails_even_hosts_under_the_process_runner(cluster):
    def resources(host):
        return {"current_instance_type": "ml.g5.xlarge"} if host == "algo-2" else {}

    reason = failed(cluster.start(SCRIPT, hosts=2, resources=resources))
    assert reason.startswith("The preflight failed. GPU 0 is missing: torch ")
    why = "" if torch.version.cuda else ", as it was built without CUDA"
    assert f" sees 0{why}.\n  rank 1 on algo-2\n" in reason


def test_the_deadline_names_the_rank_that_the_others_wait_for(cluster):
    job = cluster.prepare(SCRIPT, hosts=2, runner="torchrun", settings={"preflight_timeout": 4})
    in_ranks_of(job[1], "    import marks; marks.forever()\n")
    assert failed(job.start()).startswith(
        "The preflight failed. preflight_timeout (4 s) ran out. Still at start-up: rank 1 on "
        "algo-2.\n  rank 1 on algo-2\n"
    )


def test_ranks_that_cannot_even_keep_their_deadline_are_ended(cluster):
    quick = "import trainlaunch.stages.preflight.planner as it, trainlaunch.cli; it._BACKSTOP = 2"
    command = [sys.executable, "-c", f"{quick}; trainlaunch.cli.main()", "train"]
    settings = {"preflight_timeout": 4}
    job = cluster.prepare(SCRIPT, runner=ANY_LAUNCHER, settings=settings, command=command)
    in_ranks_of(job[0], "    import marks; marks.forever()\n")
    assert failed(job.start()).startswith(
        "The preflight failed. It did not end within 6 s: its ranks are still running."
    )


def test_a_stop_during_the_preflight_is_no_success(cluster):
    job = cluster.prepare(SCRIPT, runner=ANY_LAUNCHER)
    in_ranks_of(
        job[0],
        "    import marks, signal\n"
        "    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n"
        "    marks.mark('in'); marks.forever()\n",
    )
    job.start().wait_for_marks("in").signal()
    host = job.expect(143)[0]
    assert "That was during the preflight. Training had not begun." in host.reason
    assert not (host.base / "output/success").exists()


@pytest.mark.needs_programs("g++")
@pytest.mark.any_backend
@pytest.mark.full
def test_the_compile_level_checks_a_compiled_all_reduce(cluster, backend):
    settings = {"preflight": "compile"}
    # A host with fewer GPUs than ranks is tested on Gloo.
    shape = {"hosts": 2} if len(backend.gpus) == 1 else {"ranks": 2}
    job = cluster.start(
        SCRIPT, runner=ANY_LAUNCHER, settings=settings, env=SCALAR_INDUCTOR, **shape
    )
    wait_until(lambda: job[0].code is not None, job.logs, timeout=280)  # The caches are cold.
    assert re.search(rf"all_reduce, compiled +{backend.name} +[\d,]+ us", job.expect(0)[0].log)


@pytest.mark.full
def test_the_compile_level_shows_a_broken_compiler(cluster):
    job = cluster.start(SCRIPT, settings={"preflight": "compile"}, env={"CXX": "/no/such/g++"})
    headline, place = failed(job).splitlines()[:2]
    assert headline.startswith("The preflight failed. Error in torch.compile of an all_reduce")
    assert "No working C++ compiler" in headline
    assert place == "  rank 0 on algo-1"


@pytest.mark.any_backend
@pytest.mark.full
def test_doctor_runs_the_preflight_alone(tmp_path, backend):
    done = subprocess.run(
        [BIN / "trainlaunch", "doctor", "--collectives"],
        env={**environment(backend, ranks=2), "HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = len(backend.gpus[:2]) or 2
    assert re.search(f"ok +ranks +The preflight passed: {ranks} rank", done.stdout)
    assert list(table(done.stdout, backend.name)) == OPERATIONS
    assert os.listdir(tmp_path) == []


def test_a_broken_device_is_named_as_in_training(cluster):
    job = cluster.prepare(SCRIPT, ranks=2, runner=ANY_LAUNCHER)
    in_ranks_of(
        job[0],
        """\
    import torch
    def equal(*_):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if os.environ["LOCAL_RANK"] == "1":
        torch.equal = equal
""",
    )
    assert failed(job.start()).startswith("The preflight failed. GPU 1 on algo-1 is broken: CUDA")
    assert "SageMaker repairs hosts only after a job has failed" in job[0].failure
