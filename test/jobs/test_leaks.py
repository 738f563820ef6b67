"""Nothing that we write gives a secret, or a job's record, to others."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import dropin
from harness.cluster import BIN, ENVIRONMENT, write_files

SCRIPT = """
    import os, sys
    sys.excepthook = lambda *_: None  # What the script prints itself is not masked.
    alone = [word.replace("=", " ").split()[-1] for word in sys.argv[1:]]
    raise ValueError(f"no loss: {alone} {os.environ['AZURE_STORAGE_KEY']}")
"""
ARGUMENTS = [
    *("--header", "Authorization: Bearer hush1", "--kw", "lr=1,token=hush2"),
    *("--hf_key", "hush3", "--sort_key", "loss"),
]
SHOWN = "--header 'Authorization: Bearer ***' --kw lr=1,token=*** --hf_key *** --sort_key loss"
VARIABLES = {"AZURE_STORAGE_KEY": "hush4/Ab+c==", "TRAINLAUNCH_VERSION": "9.8.7"}


def assert_masked(log, folder):
    written = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    assert SHOWN in log
    for text in (log, written):
        assert "ValueError: no loss: ['--header', '***', " in text
        assert "hush" not in text
    assert "are not settings, and are ignored: TRAINLAUNCH_VERSION." in log


def trainlaunch(folder, *arguments):
    env = {**ENVIRONMENT, **VARIABLES}
    command = [BIN / "trainlaunch", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_train_masks_secrets_also_in_the_debug_log(cluster):
    given = {name[2:]: value for name, value in zip(ARGUMENTS[::2], ARGUMENTS[1::2], strict=True)}
    given["sagemaker_container_log_level"] = 10
    settings = {"args": ARGUMENTS}
    host = cluster.run(SCRIPT, hyperparameters=given, settings=settings, env=VARIABLES).expect(1)[0]
    assert "SM_HP_KW=lr=1,token=***\n" in host.log
    assert_masked(host.log, host.base / "output")


def test_run_masks_secrets(tmp_path):
    write_files(tmp_path, {"code/train.py": SCRIPT})
    log = trainlaunch(tmp_path, "run", "code/train.py", "--output=out", "--", *ARGUMENTS)
    assert_masked(log, tmp_path / "out/data")


@pytest.mark.parametrize(
    "options",
    [["--", *ARGUMENTS], ["--json", "--", *ARGUMENTS], ["--set", "args=--hf_key hush1 'unclosed"]],
    ids=["text", "json", "error"],
)
def test_plan_masks_secrets(tmp_path, options):
    (tmp_path / "train.py").touch()
    shown = trainlaunch(tmp_path, "plan", "train.py", *options)
    assert ("***" in shown, "hush" in shown) == (True, False), shown


def test_torchrun_masks_secrets_and_keeps_its_hosts_records_private(cluster, tmp_path):
    (shared := tmp_path / "tmp").mkdir()
    env = {**VARIABLES, "TMPDIR": str(shared)}
    job = dropin.prepare(cluster, SCRIPT, *dropin.C10D, hosts=2, env=env)
    for host in job.hosts:
        host.command += ARGUMENTS
    job.start().expect(1)
    (folder,) = {Path(re.search("records: (.*)", host.log)[1]) for host in job.hosts}
    assert (folder.parent, folder.stat().st_mode & 0o777) == (shared, 0o700)
    assert_masked(job[0].log + job[1].log, folder)
    for given in (folder, shared):
        report = trainlaunch(tmp_path, "report", given)
        assert ("ValueError: no loss" in report, "No record from" in report) == (True, False)
