"""Odd and bad config, under `trainlaunch train`. unit/test_job_input.py has more of the bad."""

import json

import pytest

SHOW = "import marks, os\nmarks.mark('env', dict(os.environ))"


def assert_refused(job, *words):
    host = job.start().expect(1)[0]
    for word in words:
        assert word in host.reason
    assert host.log.count(host.failure.splitlines()[0]) == 1
    assert "Traceback" not in host.log + host.failure


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("hyperparameters.json", '{"a": ', ["line 1"]),
        ("inputdataconfig.json", "[]", ["holds a list"]),
    ],
)
def test_a_bad_file_is_named(cluster, name, content, words):
    job = cluster.prepare(SHOW)
    path = job[0].base / "input/config" / name
    path.write_text(content)
    assert_refused(job, f"/opt/ml/input/config/{name}", *words)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"settings": {"stop_grase": 5}}, ["sagemaker_trainlaunch_stop_grase", ", stop_grace,"]),
        ({"hyperparameters": {"sagemaker_program": "trian.py"}}, ["trian.py", "train.py"]),
        ({"hyperparameters": {"sagemaker_s3_output": "ftp://x"}}, ["sagemaker_s3_output"]),
    ],
)
def test_a_bad_value_is_named(cluster, options, words):
    assert_refused(cluster.prepare(SHOW, **options), *words)


def test_a_variable_that_is_like_no_setting_gets_a_warning(cluster):
    job = cluster.run(SHOW, env={"TRAINLAUNCH_VERSION": "9.8.7"}).expect(0)
    assert job.marks("env")[0]["TRAINLAUNCH_VERSION"] == "9.8.7"
    assert "are not settings, and are ignored: TRAINLAUNCH_VERSION." in job[0].log
    assert "9.8.7" not in job[0].log


def test_an_interface_that_does_not_exist_is_replaced(cluster):
    resources = {"network_interface_name": "ethwe", "current_instance_type": "local"}
    job = cluster.run(SHOW, hosts=["algo-1-x7k2p", "algo-2-x7k2p"], resources=resources).expect(0)
    assert job.marks("env")[1]["GLOO_SOCKET_IFNAME"] == "eth0"
    assert "warning: There is no network interface ethwe here. Using eth0." in job[0].log


def test_studio_does_not_wait_for_names(cluster):
    job = cluster.prepare(SHOW, hosts=["sagemaker-local"], env={"SM_STUDIO_LOCAL_MODE": "True"})
    job.publish_names([])
    job.start().expect(0)


def test_the_code_may_be_named_by_variables(cluster):
    env = {"SAGEMAKER_PROGRAM": "main.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/input/data/code"}
    job = cluster.prepare(program=None, env=env)
    (job[0].base / "input/data/code").mkdir()
    (job[0].base / "input/data/code/main.py").write_text("print('from the channel')")
    assert job.start().expect(0)[0].stdout == b"from the channel\n"


def trainium(cluster, script=SHOW, **options):
    files = {"bin/neuron-ls": f"#!/bin/sh\necho '{json.dumps([{'nc_count': 2}])}'"}
    resources = {"current_instance_type": "ml.trn9.future"}
    job = cluster.prepare(script, runner="torchrun", files=files, resources=resources, **options)
    job[0].env["PATH"] += ":/opt/ml/code/bin"
    return job


def test_neuron_starts_a_rank_for_each_core_that_it_finds(cluster):
    job = trainium(cluster).start().expect(0)
    assert [env["SM_NUM_NEURONS"] for env in job.marks("env").values()] == ["2", "2"]
    assert "runner:  neuron" in job[0].log


def test_neuron_restarts_too(cluster):
    script = "import os\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'"
    job = trainium(cluster, script, settings={"max_restarts": 1}).start().expect(0)
    assert job[0].log.count("Restarting all ranks") == 1
