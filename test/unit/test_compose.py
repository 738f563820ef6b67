"""What `run --image` decides before it calls Docker. test/docker runs the rest."""

import os
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest
import yaml

from trainlaunch.errors import JobError
from trainlaunch.local.compose_engine import find_compose
from trainlaunch.local.compose_file import SOURCE, Project, compose_file, compose_variables
from trainlaunch.local.description import Description
from trainlaunch.local.layout import Layout
from trainlaunch.local.processes import gpus_of_host


def services(code, output, environ=(), channels=(), gpus=((),), variables=(), **options):
    project = Project("job", "image", "", 2**30, gpus)
    description = Description(code, len(gpus), {}, dict(channels), dict(variables))
    text = compose_file(project, description, Layout.create(output, **options), dict(environ))
    return yaml.safe_load(text)["services"]


def test_only_settings_are_passed_on_and_no_value_is_written_down(tmp_path):
    environ = {"TRAINLAUNCH_ARGS": "--token hunter2", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    found = services(tmp_path, tmp_path / "out", environ)
    assert "TRAINLAUNCH_ARGS" in found["algo-1"]["environment"]
    assert "AWS_SECRET_ACCESS_KEY" not in found["algo-1"]["environment"]
    assert "hunter2" not in str(found)


@pytest.mark.parametrize(
    ("output", "hidden"),
    [
        ("code/trainlaunch-output/new", ["trainlaunch-output", "venv"]),
        ("code/runs/new", ["runs/new", "venv"]),
        ("code", ["checkpoints", "hosts", "model", "venv"]),
        (".", ["venv"]),
    ],
)
def test_outputs_and_environments_are_not_part_of_the_code(tmp_path, output, hidden):
    (tmp_path / "code/venv").mkdir(parents=True)
    (tmp_path / "code/venv/pyvenv.cfg").touch()
    volumes = services(tmp_path / "code", tmp_path / output)["algo-1"]["volumes"]
    empty = [Path(volume["target"]) for volume in volumes if volume["type"] == "tmpfs"]
    assert empty == [SOURCE / name for name in hidden]


def test_a_folder_from_a_run_in_containers_can_be_used_again(tmp_path):
    files = Description(tmp_path, 1, {"sagemaker_s3_output": "s3://b"}, {}).config("algo-1", "", "")
    layout = Layout.create(tmp_path)
    layout.write_config("algo-1", files)
    paths = layout.paths("algo-1")
    for folder in (paths.output_data, paths.intermediate):  # Docker makes the first, to mount on.
        folder.mkdir()
    for file in (layout.compose_file, paths.failure, paths.output / "a", paths.intermediate / "b"):
        file.touch()
    Layout.create(tmp_path).write_config("algo-1", files)
    assert not layout.compose_file.exists()
    (earlier,) = paths.output.glob("earlier-*")
    assert set(paths.output.iterdir()) == {paths.output / "a", earlier}
    assert (earlier / "intermediate/b").exists()


def test_the_jobs_variables_are_neither_written_down_nor_given_to_compose(tmp_path):
    variables = {"HF_TOKEN": "hunter2", "DOCKER_HOST": "$elsewhere"}
    found = services(tmp_path, tmp_path / "out", variables=variables)["algo-1"]["environment"]
    carried = compose_variables(Description(tmp_path, 1, {}, {}, variables))
    assert {name: Template(found[name]).substitute(carried) for name in variables} == variables
    assert "hunter2" not in str(found)
    assert carried.keys().isdisjoint(variables)
    with pytest.raises(JobError, match="value of NOTE: it is not UTF-8"):
        compose_variables(Description(tmp_path, 1, {}, {}, {"NOTE": os.fsdecode(b"\xe9")}))


def test_with_separate_disks_a_container_writes_only_to_its_own_folder(tmp_path):
    found = services(tmp_path / "code", tmp_path, gpus=[(), ()], separate_disks=True)
    for host in ("algo-1", "algo-2"):
        mounts = {v["target"]: v["source"] for v in found[host]["volumes"] if not v["read_only"]}
        places = ("model", "output", "output/data", "checkpoints")
        assert mounts == {f"/opt/ml/{p}": f"{tmp_path}/hosts/{host}/{p}" for p in places}


def test_a_path_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(JobError, match="not UTF-8"):
        services(tmp_path, tmp_path / "out", channels={"train": Path(os.fsdecode(b"/caf\xe9"))})


@pytest.mark.parametrize(
    ("visible", "shares"),
    [("4,5,6,7", [["4", "5"], ["6", "7"]]), ("4,5,6", [["4"], ["5"]]), ("4", [["4"], ["4"]])],
)
def test_hosts_divide_the_visible_gpus(tmp_path, monkeypatch, visible, shares):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = [gpus_of_host(index, 2, len(visible.split(",")), os.environ) for index in range(2)]
    found = services(tmp_path, tmp_path / "out", gpus=gpus)
    asked = [found[f"algo-{n}"]["deploy"]["resources"]["reservations"]["devices"] for n in (1, 2)]
    assert [devices[0]["device_ids"] for devices in asked] == shares


@pytest.mark.parametrize(
    ("docker", "options", "message"),
    [
        (None, [], "no `docker` on PATH"),
        ('[ "$1" != compose ]', [], "needs Docker Compose"),
        (None, ["--gpus"], "there are none here"),
    ],
)
def test_a_missing_part_is_named(tmp_path, docker, options, message):
    (tmp_path / "train.py").touch()
    if docker:
        (tmp_path / "docker").write_text(f"#!/bin/sh\n{docker}\n")
        (tmp_path / "docker").chmod(0o755)
    done = subprocess.run(
        [sys.executable, "-m", "trainlaunch", "run", "train.py", "--image=any", *options],
        cwd=tmp_path,
        env={"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "trainlaunch-output").exists()


@pytest.mark.parametrize("version", ["1.29.2", "5.5.0"])
def test_a_standalone_compose_is_used_unless_it_is_version_1(tmp_path, monkeypatch, version):
    for name, script in (("docker", '[ "$1" = version ]'), ("docker-compose", f"echo {version}")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if version.startswith("1."):
        with pytest.raises(JobError, match=r"needs Docker Compose 2 or later.* version 1\.29\.2"):
            find_compose()
    else:
        assert find_compose() == ("docker-compose",)
