"""The XLA runner on real torch_xla, on the CPU. There, each rank is a world of one device."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from harness import wait_until
from harness.cluster import ENVIRONMENT

EXAMPLE = Path(__file__).parents[2] / "examples/xla/train.py"
ENV = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}  # torch_xla links to libpython.
# Importing torch_xla and compiling take far longer than anything in the other suites.
PATIENCE = 600
pytestmark = pytest.mark.timeout(PATIENCE + 60)

# The CUDA client makes this call by itself, from the same variables. The CPU's has no need to.
JOIN_AND_TRAIN = """
    import os, runpy, psutil, torch_xla, marks
    env = os.environ
    port = env["XLA_COORDINATOR_PORT"]
    torch_xla._XLAC._ensure_xla_coordinator_initialized(
        int(env["RANK"]), int(env["WORLD_SIZE"]), env["MASTER_ADDR"], port
    )
    served = [s for s in psutil.Process().net_connections() if s.laddr.port == int(port)]
    clients = {s.raddr.ip.removeprefix("::ffff:") for s in served if s.raddr}
    marks.mark("joined", {"port": port, "clients": sorted(clients)})
    runpy.run_path("example.py", run_name="__main__")
    if marks.RANK == 1:
        marks.await_marks("leave")
"""

WORK = """
    import os, signal, sys, psutil, torch_xla, marks
    import torch.distributed as dist
    import torch_xla.distributed.xla_backend
    import torch_xla.distributed.xla_multiprocessing as xmp
    import torch_xla.runtime as xr

    def work(index, word):
        marks.mark("worked", {
            "word": word,
            "in_the_rank_itself": "keeper.py" in " ".join(psutil.Process().parent().cmdline()),
            "replicating": torch_xla._XLAC._xla_get_replication_devices_count() > 0,
            "local_ordinal": xr.local_ordinal(),
        })
"""
CALLS = {
    "launch": "torch_xla.launch(work, args=('given',))",
    "mp_fn": "def _mp_fn(index): work(index, sys.argv[2])",
    "plain_group": "dist.init_process_group('xla'); work(0, 'given')",
    "process_group": "dist.init_process_group('xla', init_method='xla://'); work(0, 'given')",
}


def run(cluster, script, **options):
    job = cluster.start(script, runner="xla", env=ENV, **options)
    wait_until(lambda: all(host.code is not None for host in job.hosts), job.logs, PATIENCE)
    return job


def worked(local_rank):
    facts = {"in_the_rank_itself": True, "replicating": True}
    return {"word": "given", "local_ordinal": local_rank, **facts}


def test_ranks_on_two_hosts_join_one_coordinator_and_run_the_example(cluster):
    files = {"example.py": EXAMPLE.read_text()}
    job = cluster.start(JOIN_AND_TRAIN, runner="xla", env=ENV, files=files, hosts=2)
    # Rank 1 outlasts rank 0's script, and would abort if the coordinator ended with that.
    waits = "Rank 0 has finished"
    wait_until(lambda: waits in job[0].log or job[0].code is not None, job.logs, PATIENCE)
    job.mark("leave")
    job.expect(0)
    assert waits in job[0].log
    addresses = sorted(job.network.addresses.values())
    assert job.marks("joined") == {
        rank: {"port": "8547", "clients": addresses if rank == 0 else []} for rank in range(2)
    }
    for host in job.hosts:
        assert "all-reduce and reduce-scatter are right" in host.log
        (accuracy,) = re.findall(r"accuracy=(\S+)", host.log)
        assert float(accuracy) > 0.9
    assert [(host.base / "model/model.pt").exists() for host in job.hosts] == [True, False]


@pytest.mark.parametrize(
    ("kind", "hosts", "ranks"),
    [("launch", 1, 2), ("mp_fn", 1, 1), ("plain_group", 1, 1), ("process_group", 2, 1)],
)
def test_each_kind_of_script_runs_once_a_rank_with_replication_on(cluster, kind, hosts, ranks):
    job = run(
        cluster,
        f"{WORK}    {CALLS[kind]}\n",
        hosts=hosts,
        ranks=ranks,
        hyperparameters={"word": "given"},
    ).expect(0)
    assert job.marks("worked") == {rank: worked(rank % ranks) for rank in range(hosts * ranks)}


def test_a_spawned_function_saves_when_another_fails_and_the_cause_is_named(cluster):
    script = f"""{WORK}
    def train(index, word):
        work(index, word)
        signal.signal(signal.SIGTERM, lambda *_: (marks.mark("saved"), sys.exit(0)))
        marks.mark("ready")
        marks.await_marks("ready", 2)
        if marks.RANK == 1:
            raise ValueError("shard 17 is corrupt")
        marks.forever()

    if __name__ == "__main__":
        xmp.spawn(train, args=("given",), nprocs=8, start_method="fork")
    """
    job = run(cluster, script, ranks=2).expect(1)
    assert job.marks("worked") == {0: worked(0), 1: worked(1)}
    assert list(job.marks("saved")) == [0]
    assert job[0].reason.startswith("ValueError: shard 17 is corrupt\n  rank 1 on algo-1, train.py")


def test_this_torch_xla_is_refused_on_gpus(cluster):
    resources = {"current_instance_type": "ml.g5.12xlarge"}
    job = run(cluster, "import marks; marks.mark('ran')", resources=resources)
    assert "cannot serve PJRT_DEVICE=CUDA. Versions 2.2 to 2.8 can" in job.expect(1)[0].reason
    assert not job.marks("ran")


def test_the_doctor_accepts_it():
    report = subprocess.check_output(["trainlaunch", "doctor"], env=ENVIRONMENT | ENV, text=True)
    assert "ok       xla      torch_xla 2." in report
