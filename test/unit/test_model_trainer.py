"""SDK v3's files as a job. test/docker runs the real SDK."""

import json

import pytest

from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.model_trainer import with_model_trainer
from trainlaunch.job.paths import Paths
from trainlaunch.planning import choose_runner, make_plans
from trainlaunch.runners.plan import Request
from trainlaunch.source.entry import Entry

TORCHRUN = {"process_count_per_node": 4, "smp": None}
MPI = {"process_count_per_node": None, "mpi_additional_options": None}
HOSTS = ("algo-1", "algo-2", "algo-3")
# The first host has 4 GPUs, and its group is neither the first nor in one piece.
UNEQUAL = {"ml.c5.xlarge": ["algo-2"], "ml.g5.12xlarge": ["algo-3", "algo-1"]}


@pytest.fixture
def job(tmp_path):
    def build(distributed, hyperparameters=(), environ=(), groups=None, host="algo-1", **source):
        paths, environ = Paths(tmp_path), dict(environ)
        drivers = paths.channels / "sm_drivers"
        drivers.mkdir(parents=True, exist_ok=True)
        source = {"source_dir": "src", "entry_script": "train.py", "args": None, **source}
        (drivers / "sourcecode.json").write_text(json.dumps(source))
        (drivers / "distributed.json").write_text(json.dumps(distributed))
        groups = groups or {"ml.m5.xlarge": ["algo-2", "algo-1"]}
        (own,) = (kind for kind, hosts in groups.items() if host in hosts)
        resources = {
            "current_host": host,
            "current_group_name": own,
            "current_instance_type": own,
            "hosts": sorted(name for hosts in groups.values() for name in hosts),
            "instance_groups": [
                {"instance_group_name": kind, "instance_type": kind, "hosts": hosts}
                for kind, hosts in groups.items()
            ],
        }
        config = with_model_trainer(Config(dict(hyperparameters), resources, {}), paths, environ)
        return build_job(config, paths, environ, Machine())

    return build


def test_without_a_distribution_it_is_one_plain_process(job, tmp_path):
    plain = job({}, {"amp": "true"}, args=["--seed", 7])
    assert choose_runner(plain)[0].name == "process"
    assert (plain.program, plain.source) == ("train.py", f"{tmp_path}/input/data/code")
    assert plain.arguments == ("--amp", "true", "--seed", "7")
    assert plain.settings.install == "none"


def test_rank_0_is_on_the_host_that_sm_master_addr_names(job):
    torchrun = job(TORCHRUN)
    assert choose_runner(torchrun)[0].name == "torchrun"
    assert (torchrun.master, torchrun.peers) == ("algo-1", ("algo-1", "algo-2"))
    assert torchrun.settings.processes_per_host == 4


@pytest.mark.parametrize(
    ("distributed", "ranks"),
    [
        (TORCHRUN, [4, 4, 4]),
        ({**TORCHRUN, "process_count_per_node": None}, [4, 1, 4]),
        (MPI, [4, 4, 4]),
        ({**MPI, "process_count_per_node": 2}, [2, 2, 2]),
    ],
)
def test_all_instance_groups_are_one_world(job, tmp_path, distributed, ranks):
    entry = Entry(("python", "train.py"), ("train.py",))
    for host, own in zip(HOSTS, ranks, strict=True):
        built = job(distributed, groups=UNEQUAL, host=host)
        (plan,) = make_plans(Request(built, entry, tmp_path, tmp_path))
        assert (plan.hosts, plan.env["MASTER_ADDR"].value) == (HOSTS, "algo-1")
        assert (plan.local_ranks, plan.world_size) == (own, sum(ranks))


def test_a_runner_from_the_settings_spans_the_groups_too(job):
    assert job({}, {"sagemaker_trainlaunch_runner": "torchrun"}, groups=UNEQUAL).peers == HOSTS


def test_the_job_may_name_the_groups_that_are_distributed(job):
    named = {"sagemaker_distribution_instance_groups": '["ml.g5.12xlarge"]'}
    assert job(TORCHRUN, named, groups=UNEQUAL).peers == ("algo-1", "algo-3")
    assert choose_runner(job(TORCHRUN, named, groups=UNEQUAL, host="algo-2"))[0].name == "process"


def test_mpi_needs_a_count_where_the_leaders_devices_cannot_be_known(job):
    groups = {"ml.p9.48xlarge": ["algo-1"], "ml.c5.xlarge": ["algo-2"]}
    with pytest.raises(JobError, match="Set process_count_per_node"):
        job(MPI, groups=groups)
    counted = job(MPI, environ={"TRAINLAUNCH_PROCESSES_PER_HOST": "8"}, groups=groups)
    assert counted.settings.processes_per_host == 8


def test_mpi_keeps_its_options(job):
    mpi = job({"process_count_per_node": None, "mpi_additional_options": ["-x", "A=b c"]})
    assert choose_runner(mpi)[0].name == "mpi"
    assert mpi.platform["mpi_custom_mpi_options"] == "-x 'A=b c'"


def test_the_jobs_own_settings_win(job):
    own = job(
        TORCHRUN, {"sagemaker_trainlaunch_processes_per_host": "2"}, {"TRAINLAUNCH_INSTALL": "all"}
    )
    assert (own.settings.processes_per_host, own.settings.install) == (2, "all")


def test_an_unknown_distribution_is_refused(job):
    with pytest.raises(JobError, match="Use Torchrun or MPI"):
        job({"ray_workers": 2})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["x"] * 400_000, r"sourcecode\.json holds more than the limit of 65,536"),
        (["x" * 200_000], "The largest is 'sagemaker_trainlaunch_args'"),
    ],
    ids=["many", "long"],
)
def test_arguments_past_a_limit_are_refused(job, args, message):
    with pytest.raises(JobError, match=message):
        job({}, args=args)
