"""Finds a job's records in S3. This module is slow to import, so load it on demand."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from trainlaunch.errors import JobError
from trainlaunch.job.paths import split_s3_url
from trainlaunch.record.format import FOLDER, Record
from trainlaunch.record.reading import in_archive, latest_job, parse_record, printable
from trainlaunch.source import aws
from trainlaunch.source.progress import progress
from trainlaunch.source.s3 import Bucket

_ARCHIVE = "output.tar.gz"
# Only these folders are searched, as a job's other folders may hold millions of files.
_WAY_DOWN = (FOLDER, "output", "data")
_MOST_JOBS = 20
_MOST_NAMED = 5
_THREADS = 8

_NOT_YET = "SageMaker uploads a job's output only when the job has ended."
_CREDENTIALS = "Sign in to AWS again, or choose other credentials with AWS_PROFILE."
_BUCKET = "Check the bucket's name."
_REMEDIES = {
    "NoSuchKey": f"Check the URL. {_NOT_YET}",
    "NoSuchBucket": _BUCKET,
    "ParamValidationError": _BUCKET,
    "AccessDenied": "Check the URL, and that you have s3:GetObject (and kms:Decrypt, if the output "
    f"is encrypted). A prefix also needs s3:ListBucket; the URL of {_ARCHIVE} does not.",
    "NoCredentialsError": "Run `aws configure`, or choose credentials with AWS_PROFILE.",
    "ExpiredToken": _CREDENTIALS,
    "InvalidAccessKeyId": _CREDENTIALS,
    "SignatureDoesNotMatch": _CREDENTIALS,
    "InvalidObjectState": "It is archived. Restore it first.",
}


def read_from_s3(url: str) -> tuple[list[Record], list[str]]:
    """Do what `read_records` does, for the URL of an archive or of a prefix above the records."""
    name, key = split_s3_url(url)
    if _name(key) == "model.tar.gz":
        raise JobError(f"{url} is the model. The records are in {_ARCHIVE}, beside it.")
    try:
        bucket = Bucket(name, None, os.environ.get("S3_ENDPOINT_URL"))
        keys = [key] if key.endswith((".tar.gz", ".tgz", ".tar")) else _only_job(bucket, key)
        if not keys:
            raise JobError(
                f"There is no {_ARCHIVE} and no {FOLDER}/ folder of records under {url}. Give the "
                f"job's own folder, as in s3://BUCKET/PREFIX/JOB. {_NOT_YET}"
            )
        if not keys[0].endswith(".json"):
            return latest_job(_read_archive(bucket, keys[0]), url)
        with ThreadPoolExecutor(_THREADS) as threads:
            return latest_job(list(threads.map(partial(_read_record, bucket), keys)), url)
    except aws.ERRORS as error:
        remedy = _REMEDIES.get(aws.error_code(error), "Check the URL and your AWS credentials.")
        if aws.is_transient(error):
            remedy = f"Gave up after {aws.ATTEMPTS} attempts. Check that this machine can reach S3."
        raise JobError(f"Cannot read {url}: {printable(aws.one_line(error))}. {remedy}") from None
    except OSError as error:
        raise JobError(
            f"Cannot download {url}: {error.strerror or error}. Set TMPDIR to a folder with room."
        ) from None


def _only_job(bucket: Bucket, key: str) -> list[str]:
    """Return the keys that hold the records of the job at this prefix, or of the only job in it."""
    prefix = key if not key or key.endswith("/") else f"{key}/"
    if keys := _job(bucket, prefix):
        return keys
    folders = bucket.children(prefix)[1]
    jobs = {folder: keys for folder in folders[:_MOST_JOBS] if (keys := _job(bucket, folder))}
    if len(jobs) > 1 or folders[_MOST_JOBS:]:
        what = "several jobs" if len(jobs) > 1 else "too many folders to search"
        named = "".join(f"\n  {_url(bucket, job)}" for job in [*(jobs or folders)][:_MOST_NAMED])
        raise JobError(f"{_url(bucket, prefix)} holds {what}. Name one job, such as:{named}")
    return next(iter(jobs.values()), [])


def _job(bucket: Bucket, prefix: str) -> list[str]:
    """Return the key of the job's archive, or else the keys of its records."""
    keys, folders = bucket.children(prefix)
    if prefix + _ARCHIVE in keys:
        return [prefix + _ARCHIVE]
    if _name(prefix[:-1]) == FOLDER and (found := [k for k in keys if k.endswith(".json")]):
        return found
    below = (f"{prefix}{name}/" for name in _WAY_DOWN)
    return next(filter(None, (_job(bucket, one) for one in below if one in folders)), [])


def _read_archive(bucket: Bucket, key: str) -> list[tuple[str, Record | str]]:
    with tempfile.TemporaryFile() as file:
        with progress(f"Downloading {printable(_name(key))}") as show:
            bucket.download(key, file, show)
        return list(in_archive(file, _name(key)))


def _read_record(bucket: Bucket, key: str) -> tuple[str, Record | str]:
    with tempfile.TemporaryFile() as file:
        bucket.download(key, file)
        return _name(key), parse_record(file)


def _url(bucket: Bucket, key: str) -> str:
    return printable(f"s3://{bucket.name}/{key}")


def _name(key: str) -> str:
    return key.rpartition("/")[2]
