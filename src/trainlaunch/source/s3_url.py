"""Splits S3 URLs. `attach` needs this on machines that lack the packages that s3.py imports."""


def split_s3_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key."""
    bucket, _, key = url[len("s3://") :].partition("/")  # "#" and "?" are legal in a key.
    return bucket, key.lstrip("/")
