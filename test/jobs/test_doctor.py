"""`trainlaunch doctor` on hosts whose PID 1 is what containers and image builders put there."""

import subprocess

import pytest

WRAPPER = "/opt/ml/code/wrapper.sh"
# These tests are about PID 1, so all but one skip the seconds that real torch takes to import.
QUICK_TORCH = {
    "site/torch/__init__.py": "__version__ = '2.9.0'",
    "site/torch/distributed.py": "def is_available(): return False",
}
QUICK = {"PYTHONPATH": "/opt/ml/code/site"}


def test_a_sound_image_passes_with_doctor_as_pid_1(cluster):
    host = cluster.run(command=["trainlaunch", "doctor"]).expect(0)[0]
    for words in ("with torchrun and gloo", "ok       mpi      Open MPI", "ok       ssh "):
        assert words in host.log


@pytest.mark.parametrize(
    ("command", "wrapper", "level"),
    [
        (["sh", "-c", "echo trainlaunch train >/dev/null && trainlaunch doctor && :"], "", "ok"),
        (["bash", "-o", "pipefail", "-ec", "trainlaunch doctor | cat"], "", "ok"),
        ([WRAPPER], "trainlaunch doctor; exit", "ok"),
        ([WRAPPER, "doctor"], 'exec trainlaunch "$@"', "ok"),
        ([WRAPPER, "doctor"], 'trainlaunch "$@"; exit', "error"),
        (["bash", "-m", WRAPPER, "trainlaunch doctor"], 'eval "$@"', "error"),
        (["sh", "-c", 'trainlaunch "$@"; exit', "-", "doctor"], "", "error"),
        ([WRAPPER, "doctor"], "trap 'kill $!' TERM; trainlaunch \"$@\" & wait $!", "warning"),
    ],
    ids=["build", "bash build", "build script", "exec", "wrapper", "aws", "inline", "trap"],
)
def test_a_shell_as_pid_1_counts_only_as_the_entrypoint(cluster, command, wrapper, level):
    files = QUICK_TORCH | {"wrapper.sh": f"#!/bin/bash\n{wrapper}\n"}
    job = cluster.run(command=command, files=files, env=QUICK).expect(int(level == "error"))
    assert f"{level:<9}signals" in job[0].log
    assert ('ENTRYPOINT ["trainlaunch"]' in job[0].log) == (level != "ok")


@pytest.mark.needs_root
def test_a_shell_form_entrypoint_is_found_from_inside_the_running_container(cluster):
    script = "import marks; marks.mark('running'); marks.forever()"
    command = ["sh", "-c", "trainlaunch train; exit"]
    job = cluster.start(script, command=command, files=QUICK_TORCH).wait_for_marks("running")
    enter = ["nsenter", "--all", "--target", str(job[0].processes()[0].pid)]
    done = subprocess.run(
        [*enter, "trainlaunch", "doctor"], env=job[0].env | QUICK, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "error    signals  PID 1 is a shell (sh -c 'trainlaunch train; exit')" in done.stdout


def test_a_user_that_the_image_does_not_know_is_told_about_ssh(cluster):
    job = cluster.prepare(command=["trainlaunch", "doctor"], files=QUICK_TORCH, env=QUICK)
    job[0].setup.append("mount --bind /dev/null /etc/passwd")
    assert "User id 0 is not in /etc/passwd" in job.start().expect(0)[0].log
