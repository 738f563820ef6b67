"""Where a job's things are. On SageMaker, that is under ``/opt/ml``."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.job.private import make_private

PLATFORM_BASE = Path("/opt/ml")
# The variable that names the folder which a warm pool keeps between jobs.
WARM_POOL = "SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY"


@dataclass(frozen=True)
class Paths:
    base: Path = PLATFORM_BASE
    # Where the code runs, if not in the usual folder.
    own_code: Path | None = None
    # If not, `base` is for the records alone, and we do not know where the script saves.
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
        """What holds the folder of records."""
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
