"""Makes AWS clients and retries their calls. This is slow to import, so load it on demand."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config
from retrying import Retrying

logger = logging.getLogger("trainlaunch")

ATTEMPTS = 7
FIRST_WAIT_MS = 250  # The wait doubles each time, and comes to 16 s in all.
ERRORS = (exceptions.BotoCoreError, exceptions.ClientError, ValueError)

_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)

T = TypeVar("T")


def client(service: str, region: str | None, endpoint_url: str | None = None) -> Any:
    # botocore's own retries would multiply ours, and do not cover a download that breaks off.
    config = Config(connect_timeout=10, read_timeout=60, retries={"total_max_attempts": 1})
    return boto3.session.Session().client(
        service, region_name=region or None, endpoint_url=endpoint_url or None, config=config
    )


def with_retries(doing: str, call: Callable[[], T]) -> T:
    def should_retry(error: Exception) -> bool:
        if transient := is_transient(error):
            logger.warning("An attempt to %s failed: %s", doing, error)
        return transient

    result: T = Retrying(
        retry_on_exception=should_retry,
        stop_max_attempt_number=ATTEMPTS,
        wait_exponential_multiplier=FIRST_WAIT_MS / 2,
        wait_jitter_max=FIRST_WAIT_MS,  # All hosts of a job ask at the same moment.
    ).call(call)
    return result


def is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or status == 429 or error_code(error) in _TRANSIENT_CODES
    return isinstance(error, _TRANSIENT_ERRORS)


def error_code(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        return str(error.response.get("Error", {}).get("Code", ""))
    return type(error).__name__


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")[:400]
