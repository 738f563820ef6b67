"""Where a job's things are. On SageMaker, that is under ``/opt/ml``."""

import errno
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PLATFORM_BASE = Path("/opt/ml")
REQUIREMENTS = "requirements.txt"
# This variable names the folder that a warm pool keeps between jobs.
WARM_POOL = "SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY"


@dataclass(frozen=True)
class Paths:
    base: Path = PLATFORM_BASE
    # The code runs here, if that is not the usual folder.
    own_code: Path | None = None
    # Off SageMaker, `base` holds only the records, and we do not know where the script saves.
    is_sagemakers: bool = True
    # `base` is in temporary space that other users share.
    is_temporary: bool = False

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> "Paths":
        return cls(Path(environ.get("SAGEMAKER_BASE_DIR") or PLATFORM_BASE).absolute())

    def make_folder(self, folder: Path) -> None:
        """Make a folder below `base`, or raise OSError. A script may have deleted `base` too."""
        if self.is_temporary:
            make_private(self.base)
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def code(self) -> Path:
        return self.own_code or self.base / "code"

    @property
    def model(self) -> Path:
        return self.base / "model"

    @property
    def checkpoints(self) -> Path:
        return self.base / "checkpoints"

    def read_checkpoint_folder(self) -> Path:
        """The folder that SageMaker syncs, which `checkpoint_local_path` may have moved."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            config = json.loads((self.config / "checkpointconfig.json").read_bytes())
            return Path(config["LocalPath"] or self.checkpoints)
        return self.checkpoints

    @property
    def input(self) -> Path:
        return self.base / "input"

    @property
    def config(self) -> Path:
        return self.input / "config"

    @property
    def channels(self) -> Path:
        return self.input / "data"

    @property
    def output(self) -> Path:
        return self.base / "output"

    @property
    def output_data(self) -> Path:
        return self.output / "data"

    @property
    def kept(self) -> Path:
        """The folder of records is in here."""
        return self.output_data if self.is_sagemakers else self.base

    @property
    def intermediate(self) -> Path:
        return self.output / "intermediate"

    @property
    def failure(self) -> Path:
        return self.output / "failure"

    @property
    def success(self) -> Path:
        return self.output / "success"


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. Raise OSError if another user has its name."""
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
    if not is_ours(folder):
        raise PermissionError(errno.EACCES, "It is not this user's folder", str(folder))
    # After a script has emptied /tmp, a tool that writes below the folder may have made it again.
    if folder.stat().st_mode & 0o77:
        with suppress(OSError):  # Some file systems have no modes.
            folder.chmod(0o700)


def is_ours(folder: Path) -> bool:
    """A link never counts as ours, as it leads wherever its owner likes."""
    with suppress(OSError):
        status = folder.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False


def split_s3_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key."""
    bucket, _, key = url[len("s3://") :].partition("/")  # "#" and "?" are legal in a key.
    return bucket, key.lstrip("/")
