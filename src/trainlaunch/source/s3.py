"""Downloads one S3 object."""

import contextlib
from collections.abc import Callable
from typing import IO, Any

from trainlaunch.errors import JobError
from trainlaunch.source import aws
from trainlaunch.source.progress import progress
from trainlaunch.source.s3_url import split_s3_url

_CHUNK = 2**20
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


def copy_object(
    s3: Any, bucket: str, key: str, file: IO[bytes], show: Callable[[int, int], None]
) -> None:
    """Into an empty file. A download that breaks off is taken up again."""
    version: dict[str, str] = {}

    # Not boto3's download_fileobj: its threads would keep a stopped job from exiting, and
    # its HEAD request cannot tell a missing key from a missing bucket.
    def get_the_rest() -> None:
        resume = {"Range": f"bytes={file.tell()}-", **version} if file.tell() else {}
        response = s3.get_object(Bucket=bucket, Key=key, **resume)
        if "ContentRange" not in response:
            file.seek(0)
        if "ETag" in response:
            version["IfMatch"] = response["ETag"]
        total = file.tell() + response.get("ContentLength", 0)
        with contextlib.closing(response["Body"]) as body:
            while chunk := body.read(_CHUNK):
                file.write(chunk)
                show(file.tell(), total)

    aws.with_retries(f"download s3://{bucket}/{key}", get_the_rest)


def download(url: str, file: IO[bytes], region: str | None, endpoint_url: str | None) -> None:
    """The job's code."""
    bucket, key = split_s3_url(url)
    if not bucket or not key or key.endswith("/"):
        raise JobError(f"Cannot download the code from {url}. {_CHECK_URL}")
    try:
        s3 = aws.client("s3", region, endpoint_url)
        with progress("Downloading the code") as show:
            copy_object(s3, bucket, key, file, show)
    except aws.ERRORS as error:
        if aws.is_transient(error):
            remedy = (
                f"Gave up after {aws.ATTEMPTS} attempts. Check that the job can reach S3: "
                "in a VPC it needs an S3 endpoint or a NAT gateway."
            )
        else:
            remedy = _REMEDIES.get(
                aws.error_code(error), "Check the URL, the region and the job's role."
            )
        raise JobError(
            f"Cannot download the code from {url}: {aws.one_line(error)}. {remedy}"
        ) from None
