"""Compile caches from job to job. test/examples does the same with the real Inductor."""

import boto3
import pytest
from harness import examples
from moto.server import ThreadedMotoServer
from sources import NO_AWS, inside

POOL = {"SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY": "/opt/ml/checkpoints/pool"}
ENDPOINT = "http://127.0.0.1:9000"
COMPILES = """
    import os, pathlib, marks

    kernel = pathlib.Path(os.environ.get("TRITON_CACHE_DIR", "/opt/ml/model"), "kernel")
    print(f"found {kernel.read_text()}" if kernel.exists() else "compiled")
    kernel.parent.mkdir(exist_ok=True)
    kernel.write_text(marks.HOST)
"""


def prepare(cluster, script=COMPILES, env=None, **options):
    job = cluster.prepare(script, env={"TMPDIR": "/opt/ml/model", **(env or {})}, **options)
    for host in job.hosts:
        host.setup.append("umount /opt/ml/checkpoints")
    return job


def outputs(job):
    return [host.stdout.decode().strip() for host in job.hosts]


def test_the_next_job_in_a_warm_pool_finds_the_cache(cluster):
    first = prepare(cluster, env=POOL).start().expect(0)
    second = prepare(cluster, env=POOL)
    examples.sync_checkpoints(first, second)
    assert outputs(first) + outputs(second.start().expect(0)) == ["compiled", "found algo-1"]


def test_a_warm_pool_that_cannot_be_written_is_done_without(cluster):
    job = prepare(cluster, env=POOL)
    job[0].setup.append("mount -t tmpfs -o ro tmpfs /opt/ml/checkpoints")
    assert outputs(job.start().expect(0)) == ["compiled"]
    assert "Cannot write to the compile cache" in job[0].log


@pytest.mark.parametrize(("ending", "code"), [("marks.forever()", 143), ("exit(3)", 3)])
def test_each_host_keeps_its_own_cache_however_the_job_ends(cluster, ending, code):
    options = {"hosts": 2, "settings": {"compile_cache": "checkpoints"}}
    first = prepare(cluster, f"{COMPILES}    print('done')\n    {ending}\n", **options).start()
    for host in first.hosts:
        host.wait_for_log("done")
    if code == 143:
        first.signal()
    second = prepare(cluster, **options)
    examples.sync_checkpoints(first.expect(code), second)
    stored = sorted(path.name for path in (second[0].base / "checkpoints").glob("*/*/*"))
    assert stored == ["algo-1.zip", "algo-2.zip"]
    assert outputs(second.start().expect(0)) == ["found algo-1", "found algo-2"]


@pytest.fixture
def run_with_s3(cluster, monkeypatch):
    """Each job gets a server of its own. They all hold the same objects."""
    for name, value in NO_AWS.items():
        monkeypatch.setenv(name, value)

    def run(url):
        job = prepare(cluster, env={"S3_ENDPOINT_URL": ENDPOINT}, settings={"compile_cache": url})
        server = ThreadedMotoServer("127.0.0.1", 9000, verbose=False)

        def start():
            server.start()
            boto3.session.Session().client("s3", endpoint_url=ENDPOINT).create_bucket(Bucket="kept")

        inside(job[0], start)
        try:
            return job.start().expect(0)
        finally:
            server.stop()

    return run


def test_a_cache_in_s3(run_with_s3):
    first, second = (run_with_s3("s3://kept/my cache") for _ in range(2))
    assert outputs(first) + outputs(second) == ["compiled", "found algo-1"]
    assert "Cannot" not in first.logs() + second.logs()
    assert "Stored the compile cache as s3://kept/my cache/ml.c5.xlarge-torch-" in first[0].log
    assert "Stored" not in second[0].log


def test_a_bucket_that_does_not_exist_is_a_warning(run_with_s3):
    log = run_with_s3("s3://missing")[0].log
    assert "Cannot store the compile cache s3://missing/" in log
    assert "NoSuchBucket" in log
