"""`trainlaunch plan` against golden files. UPDATE_GOLDEN=1 rewrites them."""

import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest

import trainlaunch
from trainlaunch.cli import main
from trainlaunch.runners.plan import Plan

CASES = {
    "process-cpu": "--instance-type ml.c5.xlarge",
    "process-gpu": "--instance-type ml.p4d.24xlarge --hosts 2 --runner process",
    "process-trainium": "--instance-type ml.trn1.32xlarge --runner process",
    "torchrun-cpu": "--instance-type ml.c5.xlarge --hosts 2 --processes-per-host 2",
    "torchrun-gpu": "--instance-type ml.p5.48xlarge --hosts 2",
    "neuron-trn1": "--instance-type ml.trn1.2xlarge",
    "neuron-trn1n": "--instance-type ml.trn1n.32xlarge --hosts 2 --runner torchrun",
    "xla-cpu": "--instance-type ml.c5.xlarge --hosts 2 --runner xla",
    "xla-gpu": "--instance-type ml.p4d.24xlarge --hosts 2 --runner xla",
    "xla-trainium": "--instance-type ml.trn1.32xlarge --hosts 2 --runner xla",
    "neuron-trn2": "--instance-type ml.trn2.48xlarge --processes-per-host 8",
    "mpi-cpu": "--instance-type ml.c5.xlarge --runner mpi",
    "mpi-gpu": "--instance-type ml.p4d.24xlarge --hosts 2 --runner mpi",
    "mpi-trainium": "--instance-type ml.trn1n.32xlarge --hosts 2 --runner mpi",
    "smddp-cpu": "--instance-type ml.c5.xlarge --runner smddp",
    "smddp-gpu": "--instance-type ml.p4d.24xlarge --hosts 2 --runner smddp",
    "smddp-trainium": "--instance-type ml.trn1.2xlarge --runner smddp",
}


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "train.py").touch()

    def run(*arguments, **env):
        return subprocess.run(
            [sys.executable, "-m", "trainlaunch", "plan", "train.py", *arguments],
            cwd=tmp_path,
            env={"PATH": "/nowhere", "HOME": str(tmp_path), **env},
            capture_output=True,
            text=True,
        )

    return run


def portable(text):
    text = text.replace(str(Path(trainlaunch.__file__).parent), "TRAINLAUNCH")
    text = re.sub(r".* needs /usr/sbin/sshd, .*\n", "", text)  # It is found without PATH.
    text = text.replace(sys.executable, "python")
    # A command quotes these paths if the checkout's has a space.
    return re.sub(r"'(python|TRAINLAUNCH/\S*)'", r"\1", text)


@pytest.mark.parametrize("name", CASES)
def test_golden(name, tmp_path, monkeypatch, capfd):
    """In this process, as a new Python costs ten times what a plan does."""
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    words = ["plan", "train.py", *CASES[name].split(), "--", "--epochs", "3"]
    monkeypatch.setattr(sys, "argv", ["trainlaunch", *words])
    env = {"PATH": "/nowhere", "HOME": str(tmp_path)}
    with mock.patch.dict(os.environ, env, clear=True), pytest.raises(SystemExit) as ending:
        main()
    shown, complaints = capfd.readouterr()
    assert (ending.value.code, complaints) == (0, "")
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(portable(shown))
    assert portable(shown) == golden.read_text()


def test_json_has_the_whole_contract_and_no_secret(plan, tmp_path):
    (tmp_path / "hp.json").write_text('{"hf_token": "hf_abcdef", "lr": 0.1, "pin_secret": "q7"}')
    done = plan("--json", "--instance-type", "g5.12xlarge", "--hyperparameters", "hp.json")
    (host,) = json.loads(done.stdout)
    assert host["env"]["SM_NUM_GPUS"]["value"] == "4"
    assert host["script"][1:] == [
        "train.py",
        "--hf_token",
        "***",
        "--lr",
        "0.1",
        "--pin_secret",
        "***",
    ]
    assert "q7" not in done.stdout
    assert "hf_abcdef" not in done.stdout
    assert sorted(os.listdir(tmp_path)) == ["hp.json", "train.py"]


def test_missing_software_is_only_a_warning(plan):
    done = plan("--instance-type", "ml.trn1.2xlarge", RUN_NEURON_PARALLEL_COMPILE="1")
    assert done.returncode == 0
    assert "warning: The neuron runner needs neuron_parallel_compile" in done.stdout


def test_a_mistyped_instance_type_is_pointed_to_the_table(plan):
    shown = plan("--instance-type", "ml.p5.48xlarg").stdout
    assert "ml.p5.48xlarg is not in the instance table (trainlaunch/hardware/" in shown


def test_a_job_that_cannot_run_is_refused(plan):
    done = plan("--instance-type", "ml.trn1.2xlarge", "--processes-per-host", "3")
    assert done.returncode == 2
    assert done.stderr == (
        "trainlaunch: error: 3 ranks a host do not fit the 2 NeuronCores on ml.trn1.2xlarge. "
        "Set processes_per_host to a count that fits: 1, 2.\n"
    )


def test_json_gives_the_whole_plan(plan):
    (host,) = json.loads(plan("--json", "--instance-type", "ml.c5.xlarge").stdout)
    assert host.keys() == {"host", *(field.name for field in fields(Plan))}
