"""The images and docker/compose.yaml, with Docker alone."""

import json
import re
import secrets
import textwrap

import pytest
import torch
from containers import ROOT, images
from harness import wait_until


@pytest.fixture
def containers(engine, code, tmp_path):
    """Starts a job as the platform does, with `docker run IMAGE train` for each host."""
    network, names = f"trainlaunch-test-{secrets.token_hex(4)}", []
    engine.docker("network", "create", "--internal", network)
    (tmp_path / "checkpoints").mkdir()

    def start(image, script, *options, count=1, **hyperparameters):
        (code / "train.py").write_text(textwrap.dedent(script))
        hosts = [f"algo-{number + 1}" for number in range(count)]
        for host in hosts:
            folder = tmp_path / host
            (folder / "input/config").mkdir(parents=True)
            (folder / "output").mkdir()
            for name, content in {
                "hyperparameters": {"sagemaker_program": "train.py", **hyperparameters},
                "resourceconfig": {"current_host": host, "hosts": hosts},
            }.items():
                (folder / f"input/config/{name}.json").write_text(json.dumps(content))
            shared = (code, tmp_path / "checkpoints")
            mounts = [f"-v{path}:/opt/ml/{path.name}" for path in (*shared, *folder.iterdir())]
            place = (f"--network={network}", f"--network-alias={host}")
            names.append(engine.docker("create", *place, *mounts, *options, image, "train")[-64:])
        engine.docker("start", *names)
        return names

    yield start
    engine.docker("rm", "--force", *names, check=False)
    engine.docker("network", "rm", network)


@pytest.mark.full
def test_no_ssh_key_is_in_the_image_or_the_layer_that_installs_sshd(engine, base, image):
    first_stage = images.build(engine, "cpu", "system", BASE_IMAGE=base)
    for layers in (first_stage, image):
        find = ("--entrypoint=find", layers, "/etc/ssh", "/root", "/home", "-type", "f")
        files = engine.docker("run", "--rm", "--network=none", *find)
        assert "/etc/ssh/sshd_config" in files
        assert not re.search(r"ssh_host_|/\.ssh/", files)


def test_compose_up_trains_the_demo(engine, image, tmp_path):
    env = {"IMAGE": image, "OUTPUT": str(tmp_path)}
    project = ("--project-name", f"trainlaunch-test-{secrets.token_hex(4)}")
    try:
        log = engine.compose(*project, "up", cwd=ROOT / "docker", env=env).stdout
    finally:
        engine.compose(*project, "down", cwd=ROOT / "docker", env=env)
    assert log.count("The job succeeded") == 2, log
    assert float(re.search(r"accuracy=([\d.]+)", log)[1]) > 0.9
    assert torch.load(tmp_path / "model/model.pt")["0.weight"].shape == (64, 64)


@pytest.mark.full
def test_a_memory_limit_is_reported_as_out_of_memory(engine, image, containers, tmp_path):
    limit = ("--memory=200m", "--memory-swap=200m")
    [name] = containers(image, "hoard = b'x' * 2**30", *limit)
    assert engine.docker("wait", name) == "137"
    headline = (tmp_path / "algo-1/output/failure").read_text().splitlines()[0]
    assert "out of memory" in headline.lower()
    assert "likely" not in headline


@pytest.mark.full
def test_hosts_with_one_hostname_are_still_two_to_mpi_and_nccl(engine, image, containers, tmp_path):
    script = """
        from mpi4py import MPI
        from marks import *

        neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        mark("seen", [neighbours, MPI.COMM_WORLD.allgather(os.environ["NCCL_HOSTID"])])
    """
    names = containers(image, script, "--hostname=aws", count=2, sagemaker_mpi_enabled="true")
    assert engine.docker("wait", *names).split() == ["0", "0"], engine.docker("logs", names[0])
    neighbours, host_ids = json.loads((tmp_path / "checkpoints/seen.1").read_text())
    assert (neighbours, len(set(host_ids))) == (1, 2)


@pytest.mark.full
def test_the_recipe_gets_the_stop_signal_past_a_dlcs_wrapper(
    engine, aws_image, containers, tmp_path
):
    script = """
        import signal, sys
        from marks import *

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(mark("saved")))
        mark("ready")
        forever()
    """
    [name] = containers(images.build(engine, "dlc", BASE_IMAGE=aws_image), script)
    wait_until((tmp_path / "checkpoints/ready.0").exists, lambda: engine.docker("logs", name))
    engine.docker("stop", "-t", "60", name)
    assert engine.docker("wait", name) == "0"
    assert (tmp_path / "checkpoints/saved.0").exists()
