"""`trainlaunch report s3://...`, against moto and stand-ins on loopback."""

import os
import sys
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer
from sources import NO_AWS, serve, tar_gz

from trainlaunch.cli import main
from trainlaunch.errors import JobError
from trainlaunch.record.reading import read_records
from trainlaunch.report.remote import read_from_s3
from trainlaunch.source import aws, s3

SAMPLE = Path(__file__).parent / "records/format-1/restarts"
RECORDS = {f"trainlaunch/{path.name}": path.read_bytes() for path in SAMPLE.iterdir()}
ARCHIVE = tar_gz(RECORDS)
OBJECTS = {
    "team/job #1?/output/output.tar.gz": ARCHIVE,
    "team/job #1?/output/model.tar.gz": b"weights",
    "team/job #1?-b/output/output.tar.gz": b"words",
    "team/running/source/sourcedir.tar.gz": b"code",
    **{f"alone/plain/output/output/{name}": content for name, content in RECORDS.items()},
    "alone/plain/output/output/metrics.json": b"{}",
    "alone/plain/output/model/trainlaunch/config.json": b"{}",
    **{f"crowd/{number}/notes": b"" for number in range(21)},
}


@pytest.fixture(scope="module")
def moto_url(_aws_models_read_once):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {**NO_AWS, "S3_ENDPOINT_URL": url, "BOTO_CONFIG": os.devnull}.items():
            patch.setenv(name, value)
        patch.setattr(aws, "FIRST_WAIT_MS", 1)
        client = boto3.session.Session().client("s3", endpoint_url=url)
        client.create_bucket(Bucket="reports")
        for key, body in OBJECTS.items():
            client.put_object(Bucket="reports", Key=key, Body=body)
        yield url
    server.stop()


pytestmark = pytest.mark.usefixtures("moto_url")


@pytest.fixture
def downloads(monkeypatch):
    keys, copy = [], s3.Bucket.download

    def noting(bucket, key, *rest):
        keys.append(key)
        copy(bucket, key, *rest)

    monkeypatch.setattr(s3.Bucket, "download", noting)
    return keys


@pytest.mark.parametrize("rest", ["", "/", "/output", "/output/", "/output/output.tar.gz"])
def test_the_archive_alone_is_downloaded(downloads, rest):
    assert read_from_s3(f"s3://reports/team/job #1?{rest}") == read_records(SAMPLE)
    assert downloads == ["team/job #1?/output/output.tar.gz"]


@pytest.mark.parametrize(
    "rest", ["", "/plain/", "/plain/output", "/plain/output/output/trainlaunch"]
)
def test_of_uncompressed_output_the_records_alone_are_downloaded(downloads, rest):
    assert read_from_s3(f"s3://reports/alone{rest}") == read_records(SAMPLE)
    assert sorted(downloads) == sorted(f"alone/plain/output/output/{name}" for name in RECORDS)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("reports/team", r"several jobs. Name one.*\n  s3://reports/team/job #1\?/$"),
        ("reports/crowd", "too many folders to search. Name one job"),
        ("reports/team/running", "no output.tar.gz and no trainlaunch/.*when the job has ended"),
        ("reports/team/jo", "no output.tar.gz"),
        ("reports/team/running/output/output.tar.gz", "NoSuchKey.*when the job has ended"),
        ("reports/team/job #1?/output/model.tar.gz", "is the model. The records are in output"),
        ("reports/team/job #1?-b", "output.tar.gz is not a whole tar archive"),
        ("absent/job", "NoSuchBucket.*Check the bucket's name"),
        ("", "Check the bucket's name"),
    ],
)
def test_a_wrong_url_is_explained(downloads, url, message):
    with pytest.raises(JobError, match=f"(?s){message}") as error:
        read_from_s3(f"s3://{url}")
    assert f"s3://{url}" in str(error.value)
    assert not [key for key in downloads if "model" in key]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "AccessDenied", "s3:GetObject.*s3:ListBucket"),
        (400, "ExpiredToken", "Sign in to AWS again"),
        (503, "SlowDown", "Gave up after 7 attempts"),
    ],
)
@pytest.mark.parametrize("key", ["job", "job/output/output.tar.gz"])
def test_a_refusal_has_its_remedy(monkeypatch, status, code, message, key):
    body = f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()
    with serve(lambda _: (status, body, {})) as endpoint:
        monkeypatch.setenv("S3_ENDPOINT_URL", endpoint)
        with pytest.raises(JobError, match=f"{code}.*{message}"):
            read_from_s3(f"s3://reports/{key}")


def test_without_credentials_it_says_how_to_get_them(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(JobError, match=r"Unable to locate credentials\. Run `aws configure`"):
        read_from_s3("s3://reports/alone")


def test_the_command_takes_a_url(monkeypatch, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("An older page")
    arguments = ["trainlaunch", "report", "s3://reports/alone", "--html", str(page)]
    monkeypatch.setattr(sys, "argv", arguments)
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert "test-job: succeeded" in page.read_text()
