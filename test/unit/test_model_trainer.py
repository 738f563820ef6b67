"""SDK v3's files as a job. test/docker runs the real SDK."""

import json

import pytest

from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.model_trainer import with_model_trainer
from trainlaunch.job.paths import Paths
from trainlaunch.planning import choose_runner

TORCHRUN = {"process_count_per_node": 4, "smp": None}
GROUP = {"instance_group_name": "all", "instance_type": "ml.m5.xlarge"}


@pytest.fixture
def job(tmp_path):
    def build(distributed, hyperparameters=(), environ=(), **source):
        paths, environ = Paths(tmp_path), dict(environ)
        drivers = paths.channels / "sm_drivers"
        drivers.mkdir(parents=True)
        source = {"source_dir": "src", "entry_script": "train.py", "args": None, **source}
        (drivers / "sourcecode.json").write_text(json.dumps(source))
        (drivers / "distributed.json").write_text(json.dumps(distributed))
        resources = {
            "current_host": "algo-1",
            "current_group_name": "all",
            "hosts": ["algo-1", "algo-2"],
            "instance_groups": [{**GROUP, "hosts": ["algo-2", "algo-1"]}],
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
