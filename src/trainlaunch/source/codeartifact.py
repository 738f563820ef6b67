"""Points pip at a CodeArtifact repository, with the token in no argument and on no disk."""

import contextlib
import ctypes
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from trainlaunch.errors import JobError
from trainlaunch.source import aws

logger = logging.getLogger("trainlaunch")

_ARN = re.compile(
    r"arn:[^:]+:codeartifact:(?P<region>[^:]+):(?P<owner>[^:]+)"
    r":repository/(?P<domain>[^/]+)/(?P<repository>.+)"
)
_MFD_CLOEXEC = 1


def log_in(arn: str, environ: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Return the variables for pip, and the token."""
    parts = _ARN.fullmatch(arn)
    if not parts:
        raise JobError(
            f"CA_REPOSITORY_ARN is {arn!r}, which is not the ARN of a repository. Write it like "
            "arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/REPOSITORY."
        )
    domain = {"domain": parts["domain"], "domainOwner": parts["owner"]}
    try:
        client = aws.client("codeartifact", parts["region"])
        token = aws.with_retries(
            "get a CodeArtifact token", lambda: client.get_authorization_token(**domain)
        )["authorizationToken"]
        endpoint = aws.with_retries(
            "find the CodeArtifact repository",
            lambda: client.get_repository_endpoint(
                **domain, repository=parts["repository"], format="pypi"
            ),
        )["repositoryEndpoint"]
    except aws.ERRORS as error:
        raise JobError(
            f"Cannot use the repository {arn} (CA_REPOSITORY_ARN): {aws.one_line(error)}. "
            "Check that it exists and can be reached, and that the job's role has "
            "codeartifact:GetAuthorizationToken, codeartifact:GetRepositoryEndpoint, "
            "codeartifact:ReadFromRepository and sts:GetServiceBearerToken."
        ) from None
    index = f"{endpoint.rstrip('/')}/simple/"
    logger.info("pip uses the CodeArtifact repository %s", index)
    # Not in the URL: pip repeats that in the arguments of the pip that it starts for a build.
    login = f"machine {urlsplit(index).hostname} login aws password {token}\n"
    netrc = _in_memory(_users_netrc(environ) + b"\n\n" + login.encode())
    return {"PIP_INDEX_URL": index, "NETRC": netrc}, token


def _users_netrc(environ: Mapping[str, str]) -> bytes:
    home = environ.get("HOME") or os.path.expanduser("~")
    with contextlib.suppress(OSError):
        return Path(environ.get("NETRC") or f"{home}/.netrc").read_bytes()
    return b""


def _in_memory(content: bytes) -> str:
    """Return a path that this user can read for as long as this process lives."""
    # conda's builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"netrc", _MFD_CLOEXEC)
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, content)
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
