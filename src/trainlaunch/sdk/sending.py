"""Puts the bundle where a job's channel can read it: in S3, or in a folder for local mode."""

import hashlib
import logging
import re
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from trainlaunch.bundle.build import build_bundle
from trainlaunch.errors import JobError
from trainlaunch.job import attached
from trainlaunch.job.paths import make_private, split_s3_url

log = logging.getLogger("trainlaunch")

_S3 = re.compile(r"s3://[^/\s]+(/.*)?")


@dataclass(frozen=True)
class Place:
    """An S3 prefix."""

    bucket: str
    prefix: str = ""

    @classmethod
    def of(cls, uri: object) -> "Place | None":
        return cls(*split_s3_url(uri)) if isinstance(uri, str) and _S3.fullmatch(uri) else None

    def key_for(self, output: object, kms_key: object) -> object:
        """The output's KMS key is for the output's bucket. Another may demand a key of its own."""
        own = Place.of(output)
        return None if own and own.bucket != self.bucket else kms_key


@cache
def bundle() -> bytes:
    """Build the bundle once. `attach` calls this early, so that a failure changes nothing."""
    try:
        return build_bundle()
    except JobError as error:
        raise ValueError(str(error)) from None


def upload(
    s3: Any, place: Place, kms_key: object, region: str | None, *, tuned: bool = False
) -> str:
    """Upload the bundle, and return the channel's URI.

    The folder is named for the bundle's content, so jobs share it.
    """
    from botocore.exceptions import ClientError

    if region and (actual := _region_of(s3, place.bucket)) not in (None, region):
        raise ValueError(
            f"SageMaker reads a channel only from the job's region, {region}, and s3://"
            f"{place.bucket} is in {actual}. Give attach a bundle_location in {region}."
        )
    digest = hashlib.sha256(bundle()).hexdigest()
    has_key = kms_key and isinstance(kms_key, str)
    # Each KMS key gets a copy, since another job's role may not be able to use this key.
    if has_key:
        digest += f"-{hashlib.sha256(str(kms_key).encode()).hexdigest()[:8]}"
    folder = "/".join(filter(None, (place.prefix.strip("/"), attached.CHANNEL, digest)))
    files = {attached.BUNDLE: bundle()}
    if tuned:
        files[attached.HOOK] = attached.HOOK_TEXT.encode()
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if has_key else {}
    for name, data in files.items():
        where = {"Bucket": place.bucket, "Key": f"{folder}/{name}"}
        try:
            if not _is_there(s3, where, data):
                s3.put_object(**where, Body=data, **encryption)
        except ClientError as error:
            raise ValueError(
                f"Cannot put {name} in s3://{place.bucket}/{folder}: {error}. Give attach a "
                "bundle_location that you can write and the job's role can read and list."
            ) from error
    return f"s3://{place.bucket}/{folder}/"


def _region_of(s3: Any, bucket: str) -> str | None:
    """S3 names the region even to a user who may not list the bucket."""
    from botocore.exceptions import ClientError

    try:
        answer = s3.head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response
    region = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
    return str(region) if region else None


def _is_there(s3: Any, where: dict[str, str], data: bytes) -> bool:
    """True if the object has these bytes. The job will run it, so its metadata is not trusted."""
    from botocore.exceptions import ClientError

    try:
        body = s3.get_object(**where)["Body"]
    # A user who may not list the bucket gets "access denied" for a missing object.
    except ClientError:
        return False
    is_same: bool = body.read(len(data) + 1) == data
    body.close()
    if not is_same:
        log.warning("s3://%(Bucket)s/%(Key)s has the wrong checksum. Replacing it.", where)
    return is_same


def local_folder(parent: str | None) -> str:
    """Return a folder that holds the bundle, for local mode.

    The folder lasts as long as this process, since the SDK may not wait for the job.
    """
    private = Path(_temporary(parent).name)
    make_private(private)  # A cleaner of /tmp may have removed the folder since the last job.
    folder = private / attached.CHANNEL
    folder.mkdir(exist_ok=True)
    file = folder / attached.BUNDLE
    if not file.exists():
        file.write_bytes(bundle())
    # The image may run as another user. Docker mounts this folder, and not its private parent.
    folder.chmod(0o755)
    file.chmod(0o644)
    return str(folder)


@cache
def _temporary(parent: str | None) -> "tempfile.TemporaryDirectory[str]":
    if parent:
        Path(parent).mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="trainlaunch-", dir=parent and Path(parent).resolve())
