"""Reads, lists and writes objects in S3. This module is slow to import, so load it on demand."""

import contextlib
from collections.abc import Callable
from typing import IO, Any

from boto3.s3.transfer import TransferConfig

from trainlaunch.errors import JobError
from trainlaunch.job.paths import split_s3_url
from trainlaunch.source import aws
from trainlaunch.source.progress import progress

_CHUNK = 2**20
_MOST_LISTED = 20_000
_CHECK_URL = "Correct sagemaker_submit_directory: it must name one object, not a prefix."
_REMEDIES = {
    "NoSuchKey": _CHECK_URL,
    "NoSuchBucket": _CHECK_URL,
    "ParamValidationError": _CHECK_URL,
    "AccessDenied": "Check that the object exists, and that the job's role has s3:GetObject on "
    "it (and kms:Decrypt, if it is encrypted).",
    "NoCredentialsError": "Give the job AWS credentials, or pass the code as a channel.",
    "PreconditionFailed": "The object was replaced during the download. Start the job again.",
}


class Bucket:
    """Each call is retried after a transient error, and otherwise raises one of `aws.ERRORS`.

    No call uses boto3's transfer threads, as they would keep a stopped job from exiting.
    """

    def __init__(self, name: str, region: str | None, endpoint_url: str | None) -> None:
        self.name = name
        self._client = aws.client("s3", region, endpoint_url)

    def download(
        self, key: str, file: IO[bytes], show: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        """Fill an empty file, and rewind it. A download that breaks off goes on from there."""
        version: dict[str, str] = {}

        # boto3's download_fileobj starts with a HEAD request, whose answer does not tell a missing
        # key from a missing bucket.
        def get_the_rest() -> None:
            resume = {"Range": f"bytes={file.tell()}-", **version} if file.tell() else {}
            response = self._client.get_object(Bucket=self.name, Key=key, **resume)
            if "ContentRange" not in response:
                file.seek(0)
            if "ETag" in response:
                version["IfMatch"] = response["ETag"]
            total = file.tell() + response.get("ContentLength", 0)
            with contextlib.closing(response["Body"]) as body:
                while chunk := body.read(_CHUNK):
                    file.write(chunk)
                    show(file.tell(), total)

        aws.with_retries(f"download s3://{self.name}/{key}", get_the_rest)
        file.seek(0)

    def download_if_present(self, key: str, file: IO[bytes]) -> bool:
        with contextlib.suppress(self._client.exceptions.NoSuchKey):
            self.download(key, file)
            return True
        return False

    def upload(self, key: str, file: IO[bytes]) -> None:
        def send() -> None:
            # boto3 closes the file that it is given, so each attempt gets a file object of its own.
            with open(file.fileno(), "rb", closefd=False) as twin:
                twin.seek(0)
                config = TransferConfig(use_threads=False)
                self._client.upload_fileobj(twin, self.name, key, Config=config)

        file.flush()
        aws.with_retries(f"upload s3://{self.name}/{key}", send)

    def children(self, prefix: str) -> tuple[list[str], list[str]]:
        """Return the keys and the folders directly under `prefix`."""

        def pages() -> Any:
            paginator = self._client.get_paginator("list_objects_v2")
            limit = {"MaxItems": _MOST_LISTED}
            return paginator.paginate(
                Bucket=self.name, Prefix=prefix, Delimiter="/", PaginationConfig=limit
            ).build_full_result()

        listed = aws.with_retries(f"list the bucket {self.name}", pages)
        keys = [one["Key"] for one in listed.get("Contents", ())]
        return keys, [one["Prefix"] for one in listed.get("CommonPrefixes", ())]


def download_code(url: str, file: IO[bytes], region: str | None, endpoint_url: str | None) -> None:
    """Download the job's code, or raise a JobError that says what to do."""
    bucket, key = split_s3_url(url)
    if not bucket or not key or key.endswith("/"):
        raise JobError(f"Cannot download the code from {url}. {_CHECK_URL}")
    try:
        with progress("Downloading the code") as show:
            Bucket(bucket, region, endpoint_url).download(key, file, show)
    except aws.ERRORS as error:
        remedy = _REMEDIES.get(
            aws.error_code(error), "Check the URL, the region and the job's role."
        )
        if aws.is_transient(error):
            remedy = (
                f"Gave up after {aws.ATTEMPTS} attempts. Check that the job can reach S3: "
                "in a VPC it needs an S3 endpoint or a NAT gateway."
            )
        raise JobError(
            f"Cannot download the code from {url}: {aws.one_line(error)}. {remedy}"
        ) from None
