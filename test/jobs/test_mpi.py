"""MPI jobs that work, on real Open MPI and ssh. `scripts/test mpi5` runs them on Open MPI 5."""

import os
import subprocess
import sys

import pytest
from harness import mounts
from harness.cluster import BIN
from harness.mpi import OPEN_MPI, PRELUDE, files_left, run_as, start, stub

SEEN = (
    PRELUDE
    + """
marks.mark("seen", {
    "rank": world.rank,
    "sum": world.allreduce(world.rank),
    "neighbours": world.Split_type(MPI.COMM_TYPE_SHARED).size,
    "names": [socket.gethostname(), MPI.Get_processor_name()],
    "version": MPI.get_vendor()[1][0],
    "uid": os.getuid(),
    "cwd": os.getcwd(),
    "argv": sys.argv[1:],
    "env": dict(os.environ),
})
"""
)
AWKWARD = "two  words\nand a 'line' with $HOME; `x` \\ é"


@pytest.mark.full
def test_ddp_trains_on_three_hosts(cluster):
    script = """
        import marks, torch
        import torch.distributed as dist
        from mpi4py import MPI
        dist.init_process_group("gloo")
        assert dist.get_rank() == MPI.COMM_WORLD.rank
        torch.manual_seed(marks.RANK)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        for _ in range(40):
            # Each rank's data asks for another slope. Only their mean is 2.
            loss = (model(torch.ones(1)) - (marks.RANK + 1)).square().sum()
            loss.backward()
            with torch.no_grad():
                model.module.weight -= 0.2 * model.module.weight.grad
            model.zero_grad()
        marks.mark("weights", MPI.COMM_WORLD.allgather(round(model.module.weight.item(), 3)))
        dist.destroy_process_group()
    """
    job = start(cluster, script, hosts=3).expect(0)
    assert job.marks("weights") == {rank: [2.0] * 3 for rank in range(3)}


def test_each_rank_has_its_own_hosts_environment_and_name(cluster):
    # Names as in the SDK's local mode, on hosts that all call themselves the same.
    names = ["algo-1-x7k2q", "algo-2-x7k2q", "algo-10-x7k2q"]
    env = {"RANK": "9", "OMPI_COMM_WORLD_LOCAL_RANK": "9", "TEXT": AWKWARD}
    arguments = ["-np", ":", AWKWARD]
    job = start(
        cluster, SEEN, hosts=names, ranks=2, env=env, settings={"args": arguments}, begin=False
    )
    for host in job.hosts:
        host.hostname = "aws"
        host.env["OWN"] = host.name
    job[0].env["LEADER_ONLY"] = "1"
    seen = job.start().expect(0).marks("seen")
    assert sorted(seen) == list(range(6))
    for rank, facts in seen.items():
        host, env = names[rank // 2], facts["env"]
        assert (facts["rank"], facts["sum"], facts["neighbours"]) == (rank, 15, 2)
        assert (facts["names"][0], facts["version"]) == (host, OPEN_MPI)
        assert (facts["cwd"], facts["argv"]) == ("/opt/ml/code", arguments)
        expected = {
            **dict.fromkeys(("OWN", "SM_CURRENT_HOST", "NCCL_HOSTID"), host),
            "HOME": str(job[rank // 2].root),
            "TEXT": AWKWARD,
            "LEADER_ONLY": "1" if rank < 2 else None,
            "LOCAL_RANK": str(rank % 2),
            "LOCAL_WORLD_SIZE": "2",
            "WORLD_SIZE": "6",
            "MASTER_ADDR": names[0],
            "TMPDIR": None,
        }
        assert {name: env.get(name) for name in expected} == expected
        assert not [name for name in env if name.startswith(("_TRAINLAUNCH", "SSH_"))]
        assert facts["names"][1] == host
    assert_quiet_after("é'\n", job)


def assert_quiet_after(end_of_banner, job):
    # Neither Open MPI nor ssh has anything to say, but for a harmless race inside Open MPI 5.
    for host in job.hosts:
        after_banner = host.log.rpartition(end_of_banner)[2].splitlines()
        assert [line for line in after_banner if "setpgid" not in line] == [
            "trainlaunch: The job succeeded.",
            "  For more, run: trainlaunch report output.tar.gz",
        ]


@pytest.mark.parametrize("slow", [0, 1], ids=["leader", "follower"])
def test_open_mpi_does_not_complain_when_one_host_is_slow_to_end(cluster, slow):
    slow_disk = (
        "import time; from trainlaunch.cli import main; "
        "from trainlaunch.supervisor.outcome import OutputFiles; write = OutputFiles.write; "
        "OutputFiles.write = lambda *args: (time.sleep(2), write(*args)); main()"
    )
    job = start(cluster, PRELUDE, hosts=2, settings={"args": ["the-end"]}, begin=False)
    job[slow].command = [sys.executable, "-c", slow_disk, "train"]
    assert_quiet_after("the-end\n", job.start().expect(0))


def test_options_and_a_count_that_leaves_a_host_idle(cluster):
    options = (
        "--NCCL_DEBUG INFO -x 'NOTE=a b' -x PATH -mca btl self,tcp -mca plm_rsh_args '-p 12345' "
        "--mca btl_tcp_if_exclude lo --bind-to none -map-by slot --tag-output"
    )
    given = {"sagemaker_mpi_custom_mpi_options": options, "sagemaker_mpi_num_processes": 3}
    env = {"OMPI_MCA_plm_rsh_args": "-p 2222"}
    job = start(cluster, SEEN, hosts=3, ranks=2, hyperparameters=given, env=env).expect(0)
    seen = job.marks("seen")
    names = ("SM_CURRENT_HOST", "LOCAL_WORLD_SIZE", "NCCL_DEBUG", "NOTE", "OMPI_MCA_btl")
    assert [[seen[rank]["env"][name] for name in names] for rank in sorted(seen)] == [
        [host, size, "INFO", "a b", "self,tcp"]
        for host, size in (("algo-1", "2"), ("algo-1", "2"), ("algo-2", "1"))
    ]
    assert "algo-3 runs none of the 3 ranks" in job[2].log


def test_map_by_node_deals_ranks_out(cluster):
    given = {"sagemaker_mpi_custom_mpi_options": "--map-by node -np 3"}
    seen = start(cluster, SEEN, hosts=2, ranks=4, hyperparameters=given).expect(0).marks("seen")
    places = {rank: (f["names"][0], f["env"]["LOCAL_RANK"]) for rank, f in seen.items()}
    assert places == {0: ("algo-1", "0"), 1: ("algo-2", "0"), 2: ("algo-1", "1")}


@pytest.mark.parametrize("uid", [0, 4321], ids=["root", "user"])
def test_a_locked_account_with_no_shell_or_home_on_a_read_only_image(cluster, uid):
    job = start(cluster, SEEN, hosts=2, begin=False)
    for host in job.hosts:
        run_as(host, uid)
        host.setup += [
            mounts.tmpfs("/run"),
            "mount -o remount,bind,ro /run",
            "mount --rbind /etc /etc",
            "mount -o remount,bind,ro /etc",
        ]
    seen = job.start().expect(0).marks("seen")
    assert [(seen[rank]["uid"], seen[rank]["sum"]) for rank in (0, 1)] == [(uid, 1)] * 2
    assert files_left(job) == []


def test_one_host_needs_neither_ssh_nor_a_network_nor_a_known_user(cluster):
    job = start(cluster, SEEN, ranks=2, begin=False)
    job[0].namespace.ip("link delete eth0")
    run_as(job[0], 4321, known=False)
    for program in ("/usr/bin/ssh", "/usr/bin/ssh-keygen", "/usr/sbin/sshd"):
        job[0].setup.append(f"mount --bind /dev/null {program}")
    assert job.start().expect(0).marks("seen")[1]["sum"] == 1


def test_sshd_admits_only_the_leaders_key_on_the_jobs_interface(cluster):
    job = start(cluster, "import marks\nmarks.mark('up')\nmarks.await_marks('go')", hosts=2)
    job.wait_for_marks("up", 2)
    listing = job[1].namespace.run("ss", "-Hltnp", capture_output=True).stdout
    (address,) = [line.split()[3] for line in listing.splitlines() if '"sshd"' in line]
    assert address.partition(":")[0] == job.network.addresses["algo-2"]
    key = job.root / "other-key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
    options = ["BatchMode=yes", "StrictHostKeyChecking=no", f"UserKnownHostsFile={os.devnull}"]
    ssh = ["ssh", "-F", os.devnull, "-i", key, *(f"-o{option}" for option in options)]
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        job[0].namespace.run(*ssh, "-N", f"ssh://sshd@{address}", capture_output=True, timeout=60)
    assert "Permission denied (publickey)" in refusal.value.stderr
    job.mark("go")
    job.expect(0)


@pytest.mark.parametrize("module", [None, "pkg.train"], ids=["script", "module"])
def test_the_script_cannot_tell(cluster, module):
    script = """
        import multiprocessing, sys
        def child():
            print(__name__)
        if __name__ == "__main__":
            print(sorted(globals()), __file__, __package__, type(__loader__), sys.argv, sys.path[0])
            print(vars(sys.modules["__main__"]) is globals(), sys.excepthook is sys.__excepthook__)
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            raise ValueError("plain")
    """
    options = {"program": "pkg/train.py", "settings": {"module": module} if module else {}}
    options["files"] = {"trainlaunch.py": "print('A launcher of the same name ran.')"}
    plain = cluster.start(script, **options)
    job = start(cluster, script, **options).expect(1)
    assert job[0].stdout == plain.expect(1)[0].stdout != b""
    assert job[0].failure == plain[0].failure
    assert "_main.py" not in job[0].log.partition("Traceback")[2]


def test_smddp_runs_each_rank_through_smddprun(cluster):
    given = {"sagemaker_distributed_dataparallel_custom_mpi_options": "-x NOTE=yes"}
    job = start(cluster, SEEN, runner="smddp", hosts=2, hyperparameters=given, begin=False)
    for host in job.hosts:
        stub(host, "smddprun", 'THROUGH=smddprun "$@"')
    names = ("THROUGH", "NOTE", "SMDATAPARALLEL_USE_HOMOGENEOUS", "SMDATAPARALLEL_SERVER_ADDR")
    seen = job.start().expect(0).marks("seen")
    for rank in (0, 1):
        assert [seen[rank]["env"][name] for name in names] == ["smddprun", "yes", "1", "algo-1"]


@pytest.mark.full
def test_ddp_trains_under_smddp_without_the_library(cluster):
    script = """
        import marks, torch
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([marks.RANK + 1.0])).backward()
        marks.mark("gradient", model.module.weight.grad.item())
        dist.destroy_process_group()
    """
    given = {"sagemaker_pytorch_ddp_enabled": True}
    job = start(cluster, script, runner="process", hosts=2, hyperparameters=given).expect(0)
    assert job.marks("gradient") == {0: 1.5, 1: 1.5}
    assert "smddprun is not installed" in job[0].log


def test_a_local_run_on_two_hosts(cluster):
    job = start(cluster, SEEN, begin=False)
    run = "run /opt/ml/code/train.py --runner mpi --hosts 2 --processes-per-host 2"
    job[0].command = [str(BIN / "trainlaunch"), *run.split(), "--output", "/opt/ml"]
    seen = job.start().expect(0).marks("seen")
    names = ("SM_CURRENT_HOST", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SAGEMAKER_BASE_DIR")
    assert [[seen[rank]["env"][name] for name in names] for rank in range(4)] == [
        [host, local_rank, local_rank, f"/opt/ml/hosts/{host}"]
        for host in ("algo-1", "algo-2")
        for local_rank in "01"
    ]
    assert (seen[3]["sum"], "NCCL_HOSTID" in seen[3]["env"]) == (6, False)
