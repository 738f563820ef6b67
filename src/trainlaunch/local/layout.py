"""The folders of a local run: one shaped like `/opt/ml` for each host, and those they share."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from trainlaunch.diagnose import record
from trainlaunch.errors import JobError
from trainlaunch.job import config
from trainlaunch.job.paths import Paths
from trainlaunch.local.description import Description

DEFAULT_PARENT = Path("trainlaunch-output")
_MARK = ".trainlaunch"


@dataclass(frozen=True)
class Layout:
    root: Path

    @classmethod
    def create(cls, output: Path | None) -> "Layout":
        """A folder that is used again keeps its model, outputs and checkpoints."""
        try:
            if output is None:
                DEFAULT_PARENT.mkdir(exist_ok=True)
                output = Path(mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=DEFAULT_PARENT))
            layout = cls(output.absolute())
            if layout.hosts.exists() and not (layout.hosts / _MARK).exists():
                raise JobError(f"{layout.hosts} is not from a run. Choose another --output.")
            for last_run in (layout.hosts, layout.data / record.FOLDER):
                shutil.rmtree(last_run, ignore_errors=True)
            for folder in (layout.model, layout.data, layout.checkpoints, layout.hosts):
                folder.mkdir(parents=True, exist_ok=True)
            (layout.hosts / _MARK).touch()
        except OSError as error:
            raise JobError(
                f"Cannot write to {error.filename}: {error.strerror}. Choose another --output."
            ) from None
        return layout

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def hosts(self) -> Path:
        return self.root / "hosts"

    def paths(self, host: str) -> Paths:
        return Paths(self.hosts / host)

    def write_config(self, host: str, files: config.Config) -> None:
        paths = self.paths(host)
        for folder in (paths.config, paths.channels, paths.output):
            folder.mkdir(parents=True)
        for name, content in (
            (config.HYPERPARAMETERS, files.hyperparameters),
            (config.RESOURCES, files.resources),
            (config.CHANNELS, files.channels),
        ):
            # Hyperparameters may hold secrets.
            (paths.config / name).touch(mode=0o600)
            (paths.config / name).write_text(json.dumps(content, indent=2))

    def shared(self, paths: Paths, description: Description) -> dict[Path, Path]:
        """The folders that all hosts see, by their place under `paths`."""
        return {
            paths.code: description.code,
            paths.model: self.model,
            paths.output_data: self.data,
            paths.checkpoints: self.checkpoints,
            **{paths.channels / name: path for name, path in description.channels.items()},
        }
