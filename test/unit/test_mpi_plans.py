"""What the mpi and smddp runners plan from counts and options."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.paths import Paths
from trainlaunch.planning import make_plans
from trainlaunch.runners.mpi.options import read_options
from trainlaunch.runners.plan import KEEPER, Request
from trainlaunch.source.entry import Entry

HOSTS = ["algo-1", "algo-2", "algo-3"]


def plan(options="", host="algo-1", env=None, machine=None, instance="ml.c5.xlarge", **given):
    given = {
        "sagemaker_mpi_enabled": True,
        "sagemaker_mpi_num_of_processes_per_host": 2,
        "sagemaker_mpi_custom_mpi_options": options,
        **given,
    }
    resources = {"current_host": host, "hosts": HOSTS, "current_instance_type": instance}
    config = Config({name: json.dumps(value) for name, value in given.items()}, resources, {})
    job = build_job(config, Paths(), env or {}, machine or Machine())
    return make_plans(Request(job, Entry(("./run",), None), Path("/code"), Path("/s")))[-1]


@pytest.fixture
def libraries(tmp_path):
    for name in ("smddprun", "smddpmprun"):
        (tmp_path / name).touch(mode=0o755)
    return {"PATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("options", "total", "counts"),
    [
        ("", None, [2, 2, 2]),
        ("", 3, [2, 1, 0]),
        ("-np 1", 3, [1, 0, 0]),
        ("--n=5", None, [2, 2, 1]),
        ("--map-by node", 4, [2, 1, 1]),
        ("-map-by ppr:3:node", None, [3, 3, 3]),
        ("-N 4", None, [4, 4, 4]),
        ("--pernode", None, [1, 1, 1]),
        ("-H algo-3:4,algo-1,algo-1", None, [2, 0, 4]),
        ("--oversubscribe", 8, [3, 3, 2]),
    ],
)
def test_every_host_knows_how_many_ranks_mpirun_gives_it(options, total, counts):
    plans = [plan(options, host, sagemaker_mpi_num_processes=total) for host in HOSTS]
    assert [one.local_ranks for one in plans] == counts
    assert {one.world_size for one in plans} == {sum(counts)}
    slots = [f"{host}:{n}" for host, n in zip(["localhost", *HOSTS[1:]], counts, strict=True) if n]
    assert f"--host {','.join(slots)} -np {sum(counts)} " in shlex.join(plans[0].launcher)
    assert plans[1].launcher == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-x 'A=b", "sagemaker_mpi_custom_mpi_options: no closing quotation. Quote them"),
        ("-x", "-x lacks a value"),
        ("-x -verbose", "-x lacks a variable's name"),
        ("--mca btl", "--mca btl lacks a value"),
        ("-np many", "-np has 'many'"),
        ("-np 7", "asks for 7 MPI processes, but its 3 host"),
        ("--hostfile hosts", "--hostfile takes the choice of hosts"),
        ("-np 1 a : b", ": takes the choice"),
        ("--host algo-9", "--host names 'algo-9'"),
        ("--host algo-2", "--host leaves out algo-1"),
        ("-x MASTER_PORT=none", "Bad value 'none' in the variable MASTER_PORT"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(JobError, match=message):
        plan(options)


@given(
    st.lists(st.sampled_from(["-x", "--mca", "-np", "=", "a=b", "-", "--", "", "'", "-H=", "1"]))
)
def test_any_options_are_read_or_refused(words):
    try:
        options = read_options({"key": " ".join(words)}, "key")
    except JobError as error:
        message = str(error)
        assert message.startswith("Bad options in the hyperparameter sagemaker_key: ")
    else:
        assert all(name and "=" not in name for name in options.variables)


def test_the_users_option_replaces_ours_and_the_rest_reaches_mpirun():
    made = plan("-bind-to core --mca pml cm --mca btl_sm_single_copy_mechanism cma -verbose")
    command = shlex.join(made.launcher[: -len(KEEPER)])
    assert (command.count("bind-to"), "--bind-to core" in command) == (1, True)
    assert command.endswith("--mca pml cm --mca btl_sm_single_copy_mechanism cma -verbose")
    assert not {"OMPI_MCA_pml", "OMPI_MCA_btl_vader_single_copy_mechanism"} & set(made.env)
    assert "OMPI_MCA_btl" not in plan(env={"OMPI_MCA_btl": "tcp,self"}).env


def test_variables_are_set_on_each_host_and_count_as_the_jobs_own():
    options = "-x 'A=b c' -x PYTHONPATH=/lib -x MASTER_ADDR=old -x RANK=5 --NCCL_DEBUG=INFO"
    env = plan(options, "algo-2").environment({"A": "the image's"})
    names = ("A", "PYTHONPATH", "MASTER_ADDR", "RANK", "NCCL_DEBUG")
    assert [env.get(name) for name in names] == ["b c", "/code:/lib", "algo-1", None, "INFO"]
    assert "A=b c" not in plan(options).launcher


def test_options_without_effect_get_a_warning():
    made = plan("-mca plm_rsh_agent ssh --tag-output -mca plm_rsh_no_tree_spawn 1")
    assert [warning.partition(" has no")[0] for warning in made.warnings] == [
        "-mca plm_rsh_agent",
        "--tag-output",
    ]
    assert "plm_rsh_agent" not in made.launcher


@pytest.mark.parametrize("runner", ["process", "torchrun", "mpi"])
def test_nccl_sees_distinct_hosts_where_they_share_a_name(runner):
    options = {"host": "algo-2", "sagemaker_trainlaunch_runner": runner}
    assert plan(machine=Machine(hostname="aws"), **options).env["NCCL_HOSTID"].value == "algo-2"
    assert "NCCL_HOSTID" not in plan(machine=Machine(hostname="algo-2"), **options).env


def test_a_hostname_library_that_fails_is_not_preloaded():
    made = plan(host="algo-3", machine=Machine(hostname="aws"))  # No /opt/ml here says algo-3.
    assert "LD_PRELOAD" not in {*made.env, *made.launcher_env}
    assert made.warnings[0].startswith("gethostname() gives aws, not algo-3")


@pytest.mark.parametrize(
    ("parameters", "installed", "launcher"),
    [
        ({"partitions": 2}, True, ("smddpmprun", "-i", "ml.c5.xlarge", "--allow-bypass")),
        ({"partitions": 2, "ddp_dist_backend": "nccl"}, True, ()),
        ({"partitions": 2}, False, ()),
    ],
)
def test_model_parallel(libraries, parameters, installed, launcher):
    made = plan(env=libraries if installed else {"PATH": "/nowhere"}, mp_parameters=parameters)
    assert made.script[: made.script.index("./run")] == launcher
    assert (made.env["NCCL_PROTO"].value, made.env["NCCL_ALGO"].value) == ("simple", "ring")
    assert "NCCL_ALGO" not in plan(env=libraries, mp_parameters={}).env


@pytest.mark.parametrize(
    ("instance", "rdma"), [("ml.p4d.24xlarge", "1"), ("ml.p3dn.24xlarge", None)]
)
def test_smddp_with_its_library_on_efa(libraries, instance, rdma):
    options = {"instance": instance, "sagemaker_trainlaunch_runner": "smddp"}
    made = plan(env=libraries, machine=Machine(gpus=8, efa=1), **options)
    env = made.environment({})
    assert made.script == ("smddprun", "./run")
    assert (env["FI_PROVIDER"], env.get("FI_EFA_USE_DEVICE_RDMA")) == ("efa", rdma)
    assert (env["SAGEMAKER_INSTANCE_TYPE"], env["SMDATAPARALLEL_SERVER_PORT"]) == (instance, "7592")
