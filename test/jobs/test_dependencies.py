"""Installs in real jobs. pip sees only local wheels, and writes only to a folder of the test."""

import contextlib
import os

import pytest
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER
from sources import (
    REPOSITORY_ARN,
    TOKEN,
    codeartifact,
    command_line,
    inside,
    make_wheel,
    offline_pip,
    refusal,
    serve,
    write_files,
)

USES_TINYDEP = "import marks, tinydep; marks.mark('version', tinydep.VERSION)"
REQUIREMENTS = {"requirements.txt": "tinydep==1.0"}
SETUP = "from setuptools import setup; setup(name='proj', version='1', packages=['pkg'])"
PROJECT = {
    "pyproject.toml": "[project]\nname = 'proj'\nversion = '1'\ndependencies = ['tinydep']\n",
    "src/proj/__init__.py": "",
    "src/proj/cli.py": "import tinydep; print('with', tinydep.VERSION)",
}


@pytest.fixture
def env(tmp_path):
    make_wheel(tmp_path / "wheels", "tinydep", "1.0")
    site = tmp_path / "site"
    return {**offline_pip(tmp_path / "wheels", site), "PYTHONPATH": str(site)}


@pytest.mark.parametrize(
    ("runner", "program"),
    [("process", "fit"), ("torchrun", "pkg.train"), in_full("mpi", "pkg/train.py")],
)
def test_setup_py_and_requirements_are_installed(cluster, env, tmp_path, runner, program):
    package = {"pkg/__init__.py": USES_TINYDEP, "pkg/train.py": "from . import tinydep"}
    files = {"setup.py": SETUP, "fit": "#!/usr/bin/python3\nimport pkg", **package, **REQUIREMENTS}
    job = cluster.run(program=program, files=files, env=env, runner=runner).expect(0)
    assert job.marks("version") == {0: "1.0"}
    assert (tmp_path / "site/pkg/train.py").exists()


def test_beside_a_shell_script_it_takes_install_all(cluster, env, tmp_path):
    options = {"program": "run.sh", "files": REQUIREMENTS, "env": env}
    host = cluster.run("true", **options).expect(0)[0]
    assert host.log.count("Not installed: requirements.txt. To install, set") == 1
    assert not (tmp_path / "site").exists()
    job = cluster.run(f'python -c "{USES_TINYDEP}"', settings={"install": "all"}, **options)
    assert job.expect(0).marks("version") == {0: "1.0"}


def test_a_failed_install_fails_every_host_with_pips_reason(cluster, env):
    job = cluster.prepare("print('started')", hosts=2, runner=ANY_LAUNCHER, env=env)
    write_files(job[1].base / "code", {"requirements.txt": "tinydep==7"})
    refusal(job.start())
    for host in job.expect(1).hosts:
        assert host.reason.startswith("pip could not install tinydep==7: No matching distribution")
        assert "algo-2" in host.reason
        assert b"started" not in host.stdout


def test_replacing_torch_gives_both_versions(cluster, env, tmp_path):
    import torch

    files = {"torch/__init__.py": "", "torch/version.py": "__version__ = '0.1+other'"}
    make_wheel(tmp_path / "wheels", "torch", "0.1", files)
    host = cluster.run("pass", files={"requirements.txt": "torch==0.1"}, env=env).expect(0)[0]
    assert f"replaced the image's torch {torch.__version__} with 0.1+other" in host.log


def test_a_slow_install_shows_progress_and_can_be_stopped(cluster, env):
    files = {"setup.py": "import time; time.sleep(3600)"}
    job = cluster.start("pass", files=files, env=env)
    job[0].wait_for_log("Still installing, after")
    job.signal()
    job.expect(143)


def test_the_codeartifact_token_is_nowhere_to_be_seen(cluster, env, tmp_path):
    script = f"{USES_TINYDEP}; import os; print(os.environ)"
    env |= {"CA_REPOSITORY_ARN": REPOSITORY_ARN, "PIP_NO_INDEX": "0", "PIP_FIND_LINKS": ""}
    job = cluster.prepare(script, files=REQUIREMENTS, env=env | {"PIP_VERBOSE": "3"})
    with contextlib.ExitStack() as stack:
        server = serve(codeartifact(tmp_path / "wheels"))
        job[0].env["AWS_ENDPOINT_URL"] = inside(job[0], lambda: stack.enter_context(server))
        assert job.start().expect(0).marks("version") == {0: "1.0"}
    for path in filter(os.path.isfile, tmp_path.rglob("*")):  # The logs are among them.
        assert TOKEN.encode() not in path.read_bytes(), path


def test_a_local_run_installs_nothing_unasked(env, tmp_path):
    code = write_files(tmp_path / "code", {"train.py": "", "setup.py": SETUP, **REQUIREMENTS})
    result = command_line("run", code / "train.py", cwd=tmp_path, **env)
    assert result.returncode == 0, result.stdout
    assert "Not installed: requirements.txt and setup.py" in result.stdout
    assert not (tmp_path / "site").exists()


def test_a_local_run_installs_a_project_once_for_all_hosts(env, tmp_path):
    code = write_files(tmp_path / "code", PROJECT)
    words = ["-m", "proj.cli", "--source-dir", code, "--hosts", 2, "--runner", "process"]
    result = command_line("run", *words, "--set", "install=all", cwd=tmp_path, **env)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("with 1.0") == 2
    assert result.stdout.count("Successfully installed") == 1
