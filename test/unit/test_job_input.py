"""Bad input is refused by name. test/jobs shows once for each step how a refusal ends a job."""

import json
import os
import sys

import pytest
from sources import write_files

from trainlaunch import cli
from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import read_config
from trainlaunch.job.job import build_job
from trainlaunch.job.paths import Paths
from trainlaunch.planning import make_plans
from trainlaunch.runners.plan import Request
from trainlaunch.source.entry import find_entry


@pytest.fixture
def refusal(tmp_path):
    """As much of the reason as SageMaker shows, from the steps that lead up to a launch."""
    paths = Paths(tmp_path)

    def refusal(hyperparameters=(), resources=(), env=(), config=(), machine=None):
        given = {"sagemaker_program": "train.py", **dict(hyperparameters)}
        encoded = {name: json.dumps(value) for name, value in given.items() if value is not ...}
        own = {"current_host": "algo-1", "hosts": ["algo-1"], **dict(resources)}
        files = {
            "hyperparameters.json": json.dumps(encoded),
            "resourceconfig.json": json.dumps({"current_instance_type": "ml.c5.xlarge", **own}),
            "inputdataconfig.json": "{}",
            **dict(config),
        }
        write_files(paths.config, {name: text for name, text in files.items() if text is not None})
        write_files(paths.code, {"train.py": ""})

        def plan():
            job = build_job(read_config(paths.config), paths, dict(env), machine or Machine())
            entry = find_entry(paths.code, job.program, job.settings.module)
            make_plans(Request(job, entry, paths.code, tmp_path / "scratch"))

        with pytest.raises(JobError) as error:
            plan()
        return str(error.value)[:1024]

    return refusal


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("resourceconfig.json", None, []),
        ("hyperparameters.json", None, []),
        ("resourceconfig.json", '{"current_host": "algo-1"}', ['"hosts"', "Make it a list"]),
        ("resourceconfig.json", '{"current_host": "algo-9", "hosts": ["algo-1"]}', ["algo-9"]),
    ],
)
def test_a_bad_file_is_named(refusal, tmp_path, name, content, words):
    reason = refusal(config={name: content})
    for word in (f"{tmp_path}/input/config/{name}", *words):
        assert word in reason


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"hyperparameters": {"sagemaker_trainlaunch_linger": "soon"}},
            ["sagemaker_trainlaunch_linger", "such as 90"],
        ),
        ({"env": {"TRAINLAUNCH_RUNNER": "slurm"}}, ["TRAINLAUNCH_RUNNER", "one of process"]),
        ({"env": {"MASTER_PORT": "http"}}, ["MASTER_PORT", "65535"]),
        ({"hyperparameters": {"sagemaker_mpi_enabled": "maybe"}}, ["sagemaker_mpi_enabled"]),
        ({"resources": {"instance_groups": [{"hosts": 3}]}}, ['"instance_groups"']),
    ],
)
def test_a_bad_value_is_named(refusal, options, words):
    reason = refusal(**options)
    for word in words:
        assert word in reason


def test_neuron_refuses_more_ranks_than_cores(refusal):
    assert "3 ranks a host do not fit the 2 NeuronCores" in refusal(
        {"sagemaker_torch_distributed_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 3},
        resources={"current_instance_type": "ml.trn9.future"},
        machine=Machine(neuron_cores=2),
    )


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"lr": 1, "prompt": "x" * 200_000}, "'prompt'"),
        ({"a": "x" * 60_000, "prompt": "x" * 80_000}, "'prompt'"),
        ({"prompt": "a\0b"}, "'prompt' holds a NUL"),
        ({"prompt": {"a": "\0"}}, "'prompt' holds a NUL"),
        ({"sagemaker_trainlaunch_args": ["x" * 200_000]}, "'sagemaker_trainlaunch_args'"),
    ],
    ids=["one", "together", "nul", "nested-nul", "args"],
)
def test_what_cannot_be_passed_is_named(refusal, hyperparameters, message):
    assert message in refusal(hyperparameters)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("../input/config/run.sh", "outside the code folder"),
        (..., "sagemaker_program"),
    ],
    ids=["outside", "none"],
)
def test_a_bad_entry_point_is_refused(refusal, program, message):
    assert message in refusal({"sagemaker_program": program})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.py", "--channel", "train=nowhere"], "nowhere, which is not a folder"),
        (["train.py", "--hosts", "0"], "not a whole number from 1"),
        ([], "There is nothing to run"),
        (["train.py", "--note", "a b"], "trainlaunch run SCRIPT -- --note 'a b'"),
        (["train.py", "fit", "--hosts=2", "--token=hush"], "SCRIPT -- fit '--token=***'\n"),
        (["train.py", "--env", "NOT_SET_HERE"], "not set here. Export it"),
        (["train.py", "--env", "=hush"], "'' in --env is not the name"),
        (["train.py", "--env", "1ST=hush"], "'1ST' in --env is not the name"),
        (["train.py", "--env", "TOKEN:hush"], "'TOKEN:...' in --env is not the name"),
        (["train.py", "--env", "SAGEMAKER_BASE_DIR=/"], "sets SAGEMAKER_BASE_DIR itself"),
        (["train.py", "--env", "TRAINLAUNCH_LINGER=soon"], "the variable TRAINLAUNCH_LINGER"),
    ],
)
def test_a_local_run_with_bad_input_makes_nothing(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(write_files(tmp_path, {"train.py": ""}))
    monkeypatch.setattr(sys, "argv", ["trainlaunch", "run", *arguments])
    # In an ASCII locale, it would replace this process.
    monkeypatch.setattr(sys, "getfilesystemencoding", lambda: "utf-8")
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert (ended.value.code, os.listdir(tmp_path)) == (2, ["train.py"])
    assert words in capsys.readouterr().err
