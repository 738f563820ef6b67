"""Points pip or uv at a CodeArtifact repository. The token is in no argument and on no disk."""

import contextlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from trainlaunch.errors import JobError
from trainlaunch.source import aws
from trainlaunch.source.install_commands import home, in_memory

logger = logging.getLogger("trainlaunch")

_ARN = re.compile(
    r"arn:[^:]+:codeartifact:(?P<region>[^:]+):(?P<owner>[^:]+)"
    r":repository/(?P<domain>[^/]+)/(?P<repository>.+)"
)


def log_in(arn: str, environ: Mapping[str, str], installer: str) -> tuple[dict[str, str], str]:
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
    logger.info("%s uses the CodeArtifact repository %s", installer, index)
    # The token stays out of the URL, which pip passes as an argument to the pip of a build.
    login = f"machine {urlsplit(index).hostname} login aws password {token}\n"
    netrc = in_memory(_users_netrc(environ) + b"\n\n" + login.encode())
    return {"PIP_INDEX_URL": index, "NETRC": netrc}, token


def _users_netrc(environ: Mapping[str, str]) -> bytes:
    with contextlib.suppress(OSError):
        return Path(environ.get("NETRC") or f"{home(environ)}/.netrc").read_bytes()
    return b""
