"""Tells the platform how the job ended. The exit code never depends on a write here."""

import fcntl
import json
import logging
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainlaunch.background import briefly
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.paths import Paths
from trainlaunch.job.secrets import MASKED

log = logging.getLogger("trainlaunch")

_RESERVE = 2**17
_SCRIPT_REASON = 2**16
_TERMINATION_LOG = Path("/dev/termination-log")
# Kubernetes keeps only the end of a longer message, and our cause is at the start.
_TERMINATION_SIZE = 4096


def script_reason(paths: Paths) -> str:
    """Return what the script has written to SageMaker's failure file."""
    return briefly(lambda: _read_failure(paths), "") if paths.is_sagemakers else ""


def _read_failure(paths: Paths) -> str:
    with suppress(OSError), paths.failure.open("rb") as file:
        return file.read(_SCRIPT_REASON).decode(errors="replace").strip()
    return ""


class Outcome:
    """The place where a platform looks for the reason why a job has ended."""

    def clear(self) -> None:
        """Forget the attempt that has failed."""

    def write(self, verdict: Verdict, reason: str) -> None:
        raise NotImplementedError

    def add(self, verdict: Verdict, note: str) -> None:
        """Tell of something that went wrong after `write`."""


class SchedulerFiles(Outcome):
    """The files in which a scheduler looks for the reason under `trainlaunch torchrun`."""

    def write(self, verdict: Verdict, reason: str) -> None:
        if not verdict.exit_code:
            return
        if "KUBERNETES_SERVICE_HOST" in os.environ or _TERMINATION_LOG.exists():
            _write_termination_log(reason)
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            _write_error_file(Path(path), verdict, reason)


def _write_termination_log(reason: str) -> None:
    """Kubernetes shows this file in the status of the pod."""
    with suppress(OSError), _TERMINATION_LOG.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # A pod may run several of us.
        file.seek(0, os.SEEK_END)
        # What the script wrote stays first.
        text = ("\n\n" * bool(file.tell()) + reason).encode(errors="replace")
        kept = text[: max(0, _TERMINATION_SIZE - file.tell())]
        file.write(kept.decode(errors="ignore").encode())


def _write_error_file(path: Path, verdict: Verdict, reason: str) -> None:
    """torchrun leaves its first failure in this form for whoever started it, such as TorchX."""
    message = {
        "message": verdict.cause.headline if verdict.cause else reason.partition("\n")[0],
        "errorCode": verdict.exit_code,
        "extraInfo": {"py_callstack": reason, "timestamp": str(int(time.time()))},
    }
    try:
        path.write_text(json.dumps({"message": message}))
    except OSError as error:
        log.warning("Could not write %s: %s.", path, error.strerror)


class OutputFiles(Outcome):
    """SageMaker reads the files `success` and `failure`."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._reserve: IO[bytes] | None = None
        self.clear()
        # A nameless file holds room for the reason, in case the script fills the disk.
        with suppress(OSError):
            self._reserve = tempfile.TemporaryFile(dir=paths.output)  # noqa: SIM115
            os.posix_fallocate(self._reserve.fileno(), 0, _RESERVE)

    def clear(self) -> None:
        with suppress(OSError):
            self._paths.success.unlink(missing_ok=True)
            self._paths.failure.unlink(missing_ok=True)

    def write(self, verdict: Verdict, reason: str) -> None:
        if self._reserve:
            self._reserve.close()
        if not verdict.exit_code:
            self._append(self._paths.success, "")
            return
        # What the script wrote stays first. A host where it wrote nothing gets a copy of that.
        if _read_failure(self._paths):
            lead = "\n\n"
        else:
            lead = verdict.cause.script_reason if verdict.cause else ""
            lead += "\n\n" if lead else ""
        self._append(self._paths.failure, lead + reason)

    def add(self, verdict: Verdict, note: str) -> None:
        if verdict.exit_code:
            self._append(self._paths.failure, f"\n{note}\n")

    def _append(self, path: Path, text: str) -> None:
        try:
            if self._paths.base.is_dir():
                path.parent.mkdir(exist_ok=True)
                with path.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(text)
        except OSError as error:
            log.warning("Could not write %s: %s.", path, error.strerror)


def log_outcome(verdict: Verdict, reason: str) -> None:
    if verdict.exit_code:
        log.error("%s", reason, extra=MASKED)
    else:
        log.info("%s", reason, extra=MASKED)
