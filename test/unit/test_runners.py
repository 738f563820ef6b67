"""Choosing a runner, and what it plans, on described hardware."""

import ast
import json
import os
import re
from pathlib import Path

import pytest
from harness.cluster import write_files

import trainlaunch
from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine, discover_machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.paths import Paths
from trainlaunch.job.runner_table import RUNNERS
from trainlaunch.planning import choose_runner, make_plans
from trainlaunch.runners.plan import Request
from trainlaunch.source.entry import Entry

TORCHRUN = {"torch_distributed_enabled": True}
GROUPS = [
    {"instance_group_name": "data", "hosts": ["algo-1"]},
    {"instance_group_name": "train", "hosts": ["algo-3", "algo-2"]},
]


def job(platform, instance="ml.c5.xlarge", hosts=2, machine=None, env=None, **resources):
    names = [f"algo-{n + 1}" for n in range(hosts)]
    config = Config(
        {f"sagemaker_{name}": json.dumps(value) for name, value in platform.items()},
        {"current_host": "algo-1", "hosts": names, "current_instance_type": instance, **resources},
        {},
    )
    return build_job(config, Paths(), env or {}, machine or Machine())


def plan(*arguments, **options):
    entry = Entry(("python", "train.py"), ("train.py",))
    return make_plans(Request(job(*arguments, **options), entry, Path("/code"), Path("/s")))[-1]


def variables(plan, *prefixes):
    return {
        name: value for name, value in plan.environment({}).items() if name.startswith(prefixes)
    }


def test_the_precedence_of_switches():
    order = [
        ("mpi_enabled", "mpi"),
        ("pytorch_ddp_enabled", "smddp"),
        ("torch_distributed_enabled", "torchrun"),
        ("distributed_dataparallel_enabled", "smddp"),
        ("pytorch_xla_multi_worker_enabled", "xla"),
    ]
    for first, (_, runner) in enumerate(order):
        switches = {key: index >= first for index, (key, _) in enumerate(order)}
        assert choose_runner(job(switches))[0].name == runner
        assert (
            choose_runner(job({**switches, "trainlaunch_runner": "process"}))[0].name == "process"
        )


@pytest.mark.parametrize("instance", ["ml.c5.xlarge", "ml.p4d.24xlarge", "ml.trn1.32xlarge"])
@pytest.mark.parametrize("switches", [{}, {"torch_distributed_enabled": "False"}])
def test_with_no_switch_there_is_one_process_a_host(instance, switches):
    planned = plan(switches, instance)
    assert (planned.runner, planned.local_ranks) == ("process", 1)


def test_only_the_distributed_group_is_distributed():
    switches = {**TORCHRUN, "distribution_instance_groups": ["train"]}
    common = {"hosts": 3, "instance_groups": GROUPS}
    assert plan(switches, current_group_name="data", **common).runner == "process"
    trainer = plan(switches, current_host="algo-2", current_group_name="train", **common)
    assert trainer.hosts == ("algo-3", "algo-2")
    assert {"--node-rank=1", "--master-addr=algo-3"} <= set(trainer.launcher)


def test_the_runner_setting_distributes_the_hosts_own_group():
    resources = {"current_host": "algo-3", "current_group_name": "train", "instance_groups": GROUPS}
    planned = plan({"trainlaunch_runner": "torchrun"}, hosts=3, **resources)
    assert planned.hosts == ("algo-3", "algo-2")
    assert json.loads(planned.env["SM_TRAINING_ENV"].value)["is_master"]


@pytest.mark.parametrize(
    ("platform", "instance", "machine", "env", "ranks"),
    [
        ({}, "ml.c5.xlarge", Machine(), {}, 1),
        ({}, "ml.g5.12xlarge", Machine(), {}, 4),
        ({}, "ml.g5.12xlarge", Machine(gpus=2), {}, 2),
        ({}, "ml.p9.future", Machine(gpus=6), {}, 6),
        ({}, "ml.p5.48xlarge", Machine(gpus=8), {"CUDA_VISIBLE_DEVICES": "4,5,6"}, 3),
        ({}, "ml.p5.48xlarge", Machine(gpus=8), {"CUDA_VISIBLE_DEVICES": "-1"}, 1),
        ({"mpi_num_of_processes_per_host": 3}, "ml.p5.48xlarge", Machine(), {}, 3),
        (
            {"mpi_num_of_processes_per_host": 3, "trainlaunch_processes_per_host": 5},
            "",
            None,
            {},
            5,
        ),
        ({}, "ml.trn1n.32xlarge", Machine(), {}, 32),
        ({}, "ml.trn9.future", Machine(neuron_cores=12), {}, 12),
        ({}, "ml.trn1.32xlarge", Machine(), {"NEURON_RT_VISIBLE_CORES": "0-7"}, 8),
        ({}, "ml.trn2.48xlarge", Machine(), {}, 64),
        ({}, "ml.trn2.48xlarge", Machine(), {"NEURON_LOGICAL_NC_CONFIG": "1"}, 128),
        ({}, "ml.trn2.48xlarge", Machine(neuron_cores=128, logical_core_size=1), {}, 128),
        ({}, "ml.trn3.48xlarge", Machine(), {}, 64),
        ({}, "ml.trn1.32xlarge", Machine(), {"NEURON_LOGICAL_NC_CONFIG": "2"}, 32),
    ],
)
def test_ranks_per_host(platform, instance, machine, env, ranks):
    assert plan({**TORCHRUN, **platform}, instance, machine=machine, env=env).local_ranks == ranks


@pytest.mark.parametrize(
    ("instance", "hosts", "ranks", "fits"),
    [
        ("ml.trn1.32xlarge", 1, 4, "1, 2, 8, 32."),
        ("ml.trn1.32xlarge", 2, 8, "fits: 32."),
        ("ml.trn2.48xlarge", 1, 8, "1, 4, 16, 64."),
    ],
)
def test_a_count_that_neuron_rules_out_gets_a_warning(instance, hosts, ranks, fits):
    (warning,) = plan(
        {**TORCHRUN, "trainlaunch_processes_per_host": ranks}, instance, hosts
    ).warnings
    assert warning.endswith(fits)


def test_the_neuron_runner_needs_cores():
    with pytest.raises(JobError, match="found no NeuronCores"):
        plan({"trainlaunch_runner": "neuron"})


@pytest.mark.parametrize("instance", ["ml.trn1.32xlarge", "ml.trn1n.32xlarge", "ml.trn2.48xlarge"])
def test_neuron_gets_efa_settings_and_nothing_that_it_derives(instance):
    assert variables(plan(TORCHRUN, instance), "FI_", "NEURON", "PJRT") == {
        "FI_PROVIDER": "efa",
        "FI_EFA_USE_DEVICE_RDMA": "1",
        "FI_EFA_FORK_SAFE": "1",
    }
    assert not variables(plan(TORCHRUN, instance, hosts=1), "FI_")


@pytest.mark.parametrize(
    ("instance", "hosts", "env", "expected"),
    [
        ("ml.trn1.32xlarge", 2, {}, "eth0"),
        ("ml.trn1.32xlarge", 2, {"NCCL_SOCKET_IFNAME": "^lo"}, "^lo"),
        ("ml.trn1.32xlarge", 2, {"CCOM_SOCKET_IFNAME": "lo"}, "lo"),
        ("ml.trn1.32xlarge", 2, {"CCOM_SOCKET_IFNAME": "ens32"}, "eth0"),
        ("ml.trn1.32xlarge", 1, {}, None),
        ("ml.p4d.24xlarge", 2, {}, None),
    ],
)
def test_neurons_collectives_get_the_jobs_interface(instance, hosts, env, expected):
    given = plan(TORCHRUN, instance, hosts, env=env).environment(env)
    assert given.get("CCOM_SOCKET_IFNAME") == expected


OLD = {"FI_PROVIDER": "efa", "NCCL_PROTO": "simple"}
RDMA = {"FI_EFA_USE_DEVICE_RDMA": "1"}


@pytest.mark.parametrize(
    ("instance", "plugin", "expected"),
    [
        ("ml.p4d.24xlarge", None, {}),
        ("ml.p4d.24xlarge", (1, 17), {}),
        ("ml.p4d.24xlarge", (1, 6), RDMA),
        ("ml.p4d.24xlarge", (1, 5), OLD | RDMA),
        ("ml.p4d.24xlarge", (), OLD | RDMA),
        ("ml.g5.48xlarge", (), OLD),
        ("ml.g5.xlarge", (), {}),
    ],
)
def test_old_efa_settings_are_only_for_old_plugins(instance, plugin, expected):
    planned = plan(TORCHRUN, instance, machine=Machine(gpus=1, efa_plugin=plugin))
    assert variables(planned, "FI_", "NCCL_PROTO", "RDMAV", "NCCL_IB") == expected


AWS = b"\0Initializing aws-ofi-nccl 1.17.1\0"
USUAL, NGC = "opt/amazon/ofi-nccl/lib", "opt/amazon/aws-ofi-nccl/lib"
PLAIN, NAMED = "libnccl-net.so", "libnccl-net-ofi.so"
SEARCHED = {"LD_LIBRARY_PATH": f"/{USUAL}"}


@pytest.mark.parametrize(
    ("files", "env", "changed"),
    [
        ({f"{USUAL}/{PLAIN}": AWS, f"{USUAL}/{NAMED}": AWS}, SEARCHED, {}),
        ({f"{USUAL}/{PLAIN}": AWS, "etc/ld.so.cache": f"\0/{USUAL}/{PLAIN}\0"}, {}, {}),
        ({f"{USUAL}/{PLAIN}": AWS}, {}, SEARCHED),
        ({f"{USUAL}/{PLAIN}": b"aws-ofi-nccl git-1a2b3c4\0"}, SEARCHED, {}),
        ({f"{USUAL}/{PLAIN}": b"aws-ofi-nccl GitHub-dev\0"}, SEARCHED, {}),
        ({f"{USUAL}/{PLAIN}": b"aws-ofi-nccl 1.5.0aws\0"}, SEARCHED, OLD | RDMA),
        ({f"{USUAL}/{NAMED}": AWS}, SEARCHED, {"NCCL_NET_PLUGIN": "ofi"}),
        ({f"{USUAL}/{NAMED}": AWS}, SEARCHED | {"NCCL_NET_PLUGIN": "none"}, {}),
        ({f"{USUAL}/{NAMED}": AWS}, {"NCCL_NET_PLUGIN": f"/{USUAL}/{NAMED}"}, {}),
        ({f"{USUAL}/{NAMED}": AWS}, {"NCCL_NET_PLUGIN": "spcx,ofi"}, SEARCHED),
        ({f"{USUAL}/{NAMED}": AWS, "etc/nccl.conf": "A=1\nNCCL_NET_PLUGIN=none\n"}, SEARCHED, {}),
        (
            {f"{NGC}/libnccl-net-aws-ofi.so": AWS, f"hpcx/{PLAIN}": "SHARP"},
            {"LD_LIBRARY_PATH": "/hpcx"},
            {"LD_LIBRARY_PATH": f"/hpcx:/{NGC}", "NCCL_NET_PLUGIN": "aws-ofi"},
        ),
        ({f"hpcx/{PLAIN}": "SHARP"}, {"LD_LIBRARY_PATH": "/hpcx"}, {}),
        # Its other libraries would replace the system's.
        ({f"opt/conda/lib/{PLAIN}": AWS}, {}, {}),
    ],
)
def test_nccl_is_told_only_what_it_lacks_to_find_the_plugin(
    tmp_path, monkeypatch, files, env, changed
):
    monkeypatch.setattr("trainlaunch.hardware.machine.count_gpus", lambda _: 1)
    write_files(tmp_path, files)
    env = {name: re.sub("^/", f"{tmp_path}/", value) for name, value in env.items()}
    machine = discover_machine({"PATH": str(tmp_path), **env}, tmp_path)
    given = plan(TORCHRUN, "ml.p4d.24xlarge", machine=machine, env=env).environment(env)
    assert changed == {
        name: value.replace(str(tmp_path), "")
        for name, value in given.items() - env.items()
        if name.startswith(("FI_", "NCCL_PROTO", "NCCL_NET", "LD_"))
    }


def test_what_the_user_set_is_kept():
    own = {
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "^docker0,lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": "4242",
        "FI_PROVIDER": "tcp",
        "OMP_NUM_THREADS": "6",
    }
    planned = plan(TORCHRUN, "ml.trn1.32xlarge", env=own)
    assert planned.environment(own).items() >= own.items()
    assert "--master-port=4242" in planned.launcher


def test_an_images_stale_variables_are_not():
    stale = {"MASTER_ADDR": "builder", "RANK": "7", "NCCL_SOCKET_IFNAME": "ens5"}
    planned = plan(TORCHRUN, env=stale)
    env = planned.environment(stale)
    assert (env["MASTER_ADDR"], env["NCCL_SOCKET_IFNAME"], env.get("RANK")) == (
        "algo-1",
        "eth0",
        None,
    )
    assert planned.warnings == ("NCCL_SOCKET_IFNAME=ens5 names no interface here. Using eth0.",)


def test_planning_changes_nothing():
    before = dict(os.environ)
    plan({**TORCHRUN, "job_name": "a", "region": "b"}, env={"SAGEMAKER_PROGRAM": "c.py"})
    assert dict(os.environ) == before


@pytest.mark.parametrize("runner", RUNNERS)
def test_planning_starts_no_process(runner, monkeypatch):
    described = job(
        {"trainlaunch_runner": runner, "trainlaunch_preflight": True},
        "ml.trn1.32xlarge",
        machine=Machine(hostname="aws"),
    )
    for name in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.posix_spawnp", "os.system"):
        monkeypatch.setattr(name, lambda *what, **_: pytest.fail(f"It started {what}."))
    request = Request(described, Entry(("python", "t.py"), ("t.py",)), Path("/code"), Path("/s"))
    assert make_plans(request)[-1].abilities.is_distributed == RUNNERS[runner].is_distributed


def test_only_the_table_tests_a_runners_name():
    found = [
        f"{path}:{node.lineno}"
        for path in Path(trainlaunch.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and "runner" in ast.unparse(node.left)
        and any(getattr(part, "value", None) in list(RUNNERS) for part in ast.walk(node))
    ]
    assert found == []
