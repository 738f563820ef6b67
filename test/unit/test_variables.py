"""Variables that have our prefix, and are not settings."""

import os
import subprocess
import sys

import pytest

from trainlaunch.errors import JobError
from trainlaunch.job.settings import Settings, read_settings, variable_warnings
from trainlaunch.sdk.request import check

OF_AN_IMAGE = ("VERSION", "HOME", "COMMIT", "INSTALL_DIR", "LOG_DIR", "")
OF_KUBERNETES = ("SERVICE_HOST", "PORT", "PORT_80_TCP_ADDR", "RUNNER_PORT", "PREFLIGHT_PORT")


@pytest.mark.parametrize("name", [*OF_AN_IMAGE, *OF_KUBERNETES])
def test_one_that_is_like_no_setting_is_named_and_ignored(name):
    environ = {f"TRAINLAUNCH_{name}": "9.8.7", "TRAINLAUNCH_LINGER": "5"}
    assert read_settings({}, environ) == Settings(linger=5)
    assert variable_warnings(environ) == [
        f"These variables are not settings, and are ignored: TRAINLAUNCH_{name}."
    ]


@pytest.mark.parametrize("name", ["RUNER", "MAX_RESTART", "HANGTIMEOUT", "LINGRE", "ARG"])
def test_a_near_miss_fails(name):
    with pytest.raises(JobError, match=f"in the variable TRAINLAUNCH_{name}. Is it "):
        read_settings({}, {f"TRAINLAUNCH_{name}": "1"})


def test_any_unknown_hyperparameter_fails():
    with pytest.raises(JobError, match="Unknown setting 'version'"):
        read_settings({"sagemaker_trainlaunch_version": "1"}, {})


def test_attach_warns_once(caplog):
    for _ in range(2):
        check({"AlgorithmSpecification": {}, "Environment": {"TRAINLAUNCH_BUILD": "9.8.7"}})
    assert caplog.text.count("are ignored: TRAINLAUNCH_BUILD.") == 1


def test_plan_warns(tmp_path):
    (script := tmp_path / "train.py").touch()
    command = [sys.executable, "-m", "trainlaunch", "plan", script]
    env = {**os.environ, "TRAINLAUNCH_VERSION": "9.8.7"}
    shown = subprocess.check_output(command, env=env, text=True)
    assert "are ignored: TRAINLAUNCH_VERSION." in shown
    assert "9.8.7" not in shown
