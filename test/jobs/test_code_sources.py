"""How the code gets to a host, and what stays as it was."""

import contextlib
import os
import shutil
import threading

import boto3
import pytest
from harness import mounts, wait_until
from harness.cluster import ENTRYPOINT, STOCK
from moto.server import ThreadedMotoServer
from sources import NO_AWS, inside, refusal, serve, tar_gz, write_files

SUBMITTED = {"train.py": "import helper", "helper.py": "import os; print('new in', os.getcwd())"}
IN_CHANNEL = "/opt/ml/input/data/code/sourcedir.tar.gz"


def submit(cluster, source=IN_CHANNEL, archive=None, **options):
    job = cluster.prepare(hyperparameters={"sagemaker_submit_directory": source}, **options)
    shutil.rmtree(job[0].base / "code")
    write_files(job[0].base, {"input/data/code/sourcedir.tar.gz": archive or tar_gz(SUBMITTED)})
    return job


def keep_code_in_the_image(host):
    """The harness mounts all of /opt/ml. SageMaker mounts only the folders in it."""
    host.setup += [
        "umount -R /opt/ml",
        mounts.tmpfs("/opt"),
        "mkdir -p /opt/ml/input /opt/ml/output",
        *(f"mount --bind {host.base}/{name} /opt/ml/{name}" for name in ("input", "output")),
    ]


@pytest.fixture
def s3_for(monkeypatch):
    for name, value in NO_AWS.items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", 9000, verbose=False)

    def start():
        server.start()
        s3 = boto3.session.Session().client("s3", endpoint_url="http://127.0.0.1:9000")
        s3.create_bucket(Bucket="jobs")
        s3.put_object(Bucket="jobs", Key="sourcedir.tar.gz", Body=tar_gz(SUBMITTED))

    def serve_to(job):
        inside(job[0], start)
        job[0].env["S3_ENDPOINT_URL"] = "http://127.0.0.1:9000"
        return job

    yield serve_to
    server.stop()


def test_the_code_and_the_launcher_do_not_wait_for_the_other_hosts(cluster):
    job = submit(cluster, hosts=2, runner="torchrun")
    first, late = job.hosts
    write_files(late.base / "code", SUBMITTED)
    write_files(late.base, {"input/data/code/sourcedir.tar.gz": tar_gz(SUBMITTED)})
    first.start()
    wait_until((first.base / "code/helper.py").exists, job.logs)
    wait_until(lambda: any("torch.distributed.run" in line for line in first.commands()), job.logs)
    assert not first.stdout
    late.start()
    assert job.expect(0)[0].stdout == b"new in /opt/ml/code\n"


def test_code_from_s3(cluster, s3_for):
    job = s3_for(submit(cluster, "s3://jobs/sourcedir.tar.gz"))
    assert job.start().expect(0)[0].stdout == b"new in /opt/ml/code\n"


def test_a_bad_s3_key(cluster, s3_for):
    reason = refusal(s3_for(submit(cluster, "s3://jobs/typo.tar.gz")).start())
    assert reason.startswith("Cannot download the code from s3://jobs/typo.tar.gz")
    assert "sagemaker_submit_directory" in reason


def test_a_stop_does_not_wait_for_a_download(cluster):
    job = submit(cluster, "s3://jobs/sourcedir.tar.gz")
    asked, over = threading.Event(), threading.Event()

    def stall(_):
        asked.set()
        over.wait()
        return 500, b"", {}

    with contextlib.ExitStack() as stack:
        job[0].env["S3_ENDPOINT_URL"] = inside(job[0], lambda: stack.enter_context(serve(stall)))
        stack.callback(over.set)
        job.start()
        assert asked.wait(120), job.logs()
        job.signal()
        assert "failed" not in job.expect(143)[0].log


def test_a_damaged_archive_leaves_nothing(cluster):
    job = submit(cluster, archive=tar_gz(SUBMITTED)[:-6]).start()
    assert refusal(job).startswith(f"The code archive {IN_CHANNEL} is damaged")
    assert not os.listdir(job[0].base / "code")


def test_an_archive_too_large_for_the_disk(cluster):
    job = submit(cluster, archive=tar_gz({**SUBMITTED, "weights": bytes(2**21)}))
    job[0].setup += ["mkdir /opt/ml/code", "mount -t tmpfs -o size=1m tmpfs /opt/ml/code"]
    assert "more than the 1 MiB free on the disk" in refusal(job.start())


def test_the_submitted_code_runs_though_the_image_left_files(cluster):
    job = submit(cluster)
    keep_code_in_the_image(job[0])
    job[0].setup += ["mkdir /opt/ml/code", "echo 'print(0)' > /opt/ml/code/helper.py"]
    assert job.start().expect(0)[0].stdout == b"new in /opt/ml/code\n"


@pytest.mark.parametrize("mount_point", ["/opt/ml", "/opt/ml/code", "/opt/ml/code/my data"])
def test_a_mounted_folder_is_left_alone(cluster, tmp_path, mount_point):
    job = submit(cluster)
    own = job[0].base / "code" if mount_point == "/opt/ml" else tmp_path / "own"
    write_files(own, {"train.py": "print('old')"})
    if mount_point != "/opt/ml":
        keep_code_in_the_image(job[0])
        job[0].setup += [f"mkdir -p '{mount_point}'", f"mount --bind {own} '{mount_point}'"]
    host = job.start().expect(0)[0]
    assert host.stdout.startswith(b"new in /")
    assert f"runs from {host.stdout.split()[-1].decode()}." in host.log
    assert {path.name: path.read_text() for path in own.iterdir()} == {"train.py": "print('old')"}


def test_a_read_only_code_folder(cluster):
    job = submit(cluster)
    job[0].setup += ["mkdir /opt/ml/code", "mount -t tmpfs -o ro tmpfs /opt/ml/code"]
    host = job.start().expect(0)[0]
    assert host.stdout.startswith(b"new in /")
    assert "/opt/ml/code cannot be written" in host.log


@pytest.mark.parametrize("command", [ENTRYPOINT, STOCK], ids=["entrypoint", "stock"])
def test_intermediate_outputs_reach_s3_to_the_last_also_after_a_restart(cluster, s3_for, command):
    script = """
        import marks, os
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        with open(f"{os.environ['SM_OUTPUT_INTERMEDIATE_DIR']}/loss-{attempt}", "w") as file:
            file.write(attempt)
        if attempt == "0":
            open("/opt/ml/output/failure", "w").write("not the end")
            marks.await_marks("go")
            raise SystemExit(1)
    """
    given = {"sagemaker_s3_output": "s3://jobs/out"}
    job = cluster.prepare(
        script, hyperparameters=given, settings={"max_restarts": 1}, command=command
    )
    s3_for(job)

    def uploaded():
        s3 = boto3.session.Session().client("s3", endpoint_url="http://127.0.0.1:9000")
        listing = inside(job[0], lambda: s3.list_objects_v2(Bucket="jobs", Prefix="out/"))
        return [entry["Key"] for entry in listing.get("Contents", [])]

    job.start()
    wait_until(uploaded, job.logs)
    job.mark("go")
    job.expect(0)
    assert uploaded() == [f"out/test-job/output/intermediate/loss-{n}" for n in (0, 1)]
