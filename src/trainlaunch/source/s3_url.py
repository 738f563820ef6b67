"""Apart from `s3.py`, whose imports are slow, and may be missing where `attach` runs."""


def split_s3_url(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url[len("s3://") :].partition("/")  # "#" and "?" are legal in a key.
    return bucket, key.lstrip("/")
