"""The manual's install for `torchrun`, `status` and `report`, where there is only torch."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from harness.cases import in_full
from harness.manual import ROOT
from packaging.requirements import Requirement


def run(*argv, **options):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)


def needed(project, **platform):
    found = map(Requirement, requires(project) or ())
    return {
        it.name for it in found if not it.marker or it.marker.evaluate({"extra": "", **platform})
    }


def lend(project, site):
    """Link a project and all that it needs into another environment, which saves a download."""
    lent = distribution(project)
    for top in {file.parts[0] for file in lent.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(lent.locate_file(top))
    for other in needed(project):
        lend(other, site)


def source_of(kind, folder):
    checkout = folder / "checkout"
    for name in (
        "src/trainlaunch",
        "src/trainlaunch.pth",
        "pyproject.toml",
        "setup.py",
        "README.rst",
    ):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, checkout / name)
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, checkout, check=True)
        return next(folder.glob("*.whl"))
    git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *step, check=True)
    return f"git+file://{checkout}"


@pytest.mark.parametrize("kind", ["wheel", in_full("git")])
def test_it_needs_no_compiler_and_changes_no_package(tmp_path, kind):
    source, scripts = source_of(kind, tmp_path), tmp_path / "env/bin"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env", check=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    lend("torch", site)
    before = set(site.glob("*.dist-info"))
    (line,) = re.findall(r"\$ (pip install --no-deps .*)", (ROOT / "docs/torchrun.md").read_text())
    words = [source if word == "." else word for word in shlex.split(line)[1:]]
    pip = sys.executable, "-m", "pip", "--python", scripts / "python"
    done = run(*pip, *words, env={**os.environ, "CC": "false"})
    assert done.returncode == 0, done.stderr
    after = set(site.glob("*.dist-info"))
    assert before <= after
    assert {it.name.partition("-")[0] for it in after - before} == {
        "trainlaunch",
        "psutil",
        "nvidia_ml_py",
    }

    def trainlaunch(*arguments):
        # In a shared temporary folder, `status` would find a later job of another test.
        env = {"PATH": f"{scripts}:{os.defpath}", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        return run(scripts / "trainlaunch", *arguments, cwd=tmp_path, env=env)

    script = shutil.copy(ROOT / "examples/crash/train.py", tmp_path)
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--log-dir=logs"
    log = trainlaunch("torchrun", *options, "--max-restarts=1", "--set=warm_start=1", script).stderr
    assert "trainlaunch: error: ValueError: shard 17 is corrupt" in log
    assert "Restarting all ranks" in log
    assert json.loads(trainlaunch("status", "--json").stdout)["state"] == "failed"
    assert trainlaunch("report", "logs", "--html").returncode == 0
    for command, project in (
        (["run", script], "sagemaker-training"),
        (["plan", script], "sagemaker-training"),
        (["report", "s3://bucket/job"], "boto3"),
    ):
        refused = trainlaunch(*command)
        assert refused.returncode == 2
        assert refused.stderr.endswith(f"python -m pip install {project}\n"), refused.stderr
        assert "Traceback" not in refused.stderr


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_only_linux_gets_torch_and_the_toolkit(platform):
    elsewhere = needed("trainlaunch", sys_platform=platform)
    assert needed("trainlaunch") - elsewhere == {"torch", "sagemaker-training"}


def test_the_report_needs_nothing_of_linux(tmp_path):
    program = """if 1:
        import argparse, os, pathlib, shutil, signal, sys, tarfile, tempfile, jinja2
        sys.modules.update(dict.fromkeys("fcntl grp pwd resource termios psutil".split()))
        del os.fork, os.geteuid, os.killpg, os.register_at_fork, signal.pthread_sigmask
        del signal.SIGHUP, signal.SIGKILL, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
        del sys.modules["_signal"].SIGRTMAX, signal.SIGRTMIN
        sys.platform = "win32"
        from trainlaunch.cli import main
        main()
    """
    records = Path(__file__).parents[1] / "unit/records/format-1/f5b4500-crash"
    for arguments in (["status"], ["report"], ["report", "--html"]):
        done = run(
            sys.executable, "-c", program, arguments[0], records, *arguments[1:], cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
    assert "needs Linux" in run(sys.executable, "-c", program, "run", "train.py").stderr
