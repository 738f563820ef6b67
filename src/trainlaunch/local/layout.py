"""Makes the folders of a local run: one like `/opt/ml` for each host, and those they share."""

import json
import logging
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from trainlaunch.errors import JobError
from trainlaunch.job import config
from trainlaunch.job.compile_cache import CACHE_FOLDER
from trainlaunch.job.documents import read_object
from trainlaunch.job.paths import Paths
from trainlaunch.local.description import Description
from trainlaunch.local.disks import Disks
from trainlaunch.record import format
from trainlaunch.record.latest import DEFAULT_PARENT, RUN_MARK
from trainlaunch.record.reading import parse_record

log = logging.getLogger("trainlaunch")

_HOST = re.compile(r"algo-[0-9]+")


@dataclass(frozen=True)
class Layout:
    root: Path
    separate_disks: bool = False

    @classmethod
    def create(cls, output: Path | None, *, separate_disks: bool = False) -> "Layout":
        """Make the output folder. If it exists, remove only what we made for the last run."""
        try:
            if output is None:
                DEFAULT_PARENT.mkdir(exist_ok=True)
                output = Path(mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=DEFAULT_PARENT))
            layout = cls(output.absolute(), separate_disks)
            if layout.hosts.exists() and not (layout.root / RUN_MARK).exists():
                raise JobError(f"{layout.hosts} is not from a run. Choose another --output.")
            for folder in (layout.model, layout.data, layout.checkpoints, layout.hosts):
                folder.mkdir(parents=True, exist_ok=True)
            (layout.root / RUN_MARK).touch()
            layout._forget_last_run()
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

    @property
    def compose_file(self) -> Path:
        return self.hosts / "compose.yaml"

    @property
    def disks(self) -> Disks:
        return Disks(self.hosts, self._results(Paths(Path())), self.checkpoints)

    def paths(self, host: str) -> Paths:
        return Paths(self.hosts / host)

    def not_code(self, code: Path) -> set[Path]:
        """Find the outputs and virtual environments among the code, which a host does not get."""
        root = self.root.resolve()
        own = [path.resolve() for path in (self.model, self.checkpoints, self.hosts)]
        environments = [marker.parent for marker in code.glob("*/pyvenv.cfg")]
        found = {
            folder
            for folder in (code / DEFAULT_PARENT, *(own if root == code else [root]), *environments)
            if code in folder.parents and folder.is_dir() and not folder.is_symlink()
        }
        return {folder for folder in found if found.isdisjoint(folder.parents)}

    def write_config(self, host: str, files: config.Config) -> None:
        paths = self.paths(host)
        for folder in (paths.config, paths.channels, paths.output):
            folder.mkdir(parents=True, exist_ok=True)
        for name in files.channels:
            _vacate(paths.channels / name)
        if "sagemaker_s3_output" in files.hyperparameters:
            _vacate(paths.intermediate)  # The toolkit syncs only a folder that it has made.
        for name, content in (
            (config.HYPERPARAMETERS, files.hyperparameters),
            (config.RESOURCES, files.resources),
            (config.CHANNELS, files.channels),
        ):
            # Hyperparameters may hold secrets.
            (paths.config / name).touch(mode=0o600)
            (paths.config / name).write_text(json.dumps(content, indent=2))

    def folders(self, host: str, paths: Paths, description: Description) -> dict[Path, Path]:
        """Map each path that a host sees under `paths` to the real folder behind it."""
        results = self._results(paths)
        if self.separate_disks:
            results = dict(zip(results, self._results(self.paths(host)), strict=True))
        return {
            paths.code: self.paths(host).code if self.separate_disks else description.code,
            **results,
            **{paths.channels / name: path for name, path in description.channels.items()},
        }

    def _results(self, paths: Paths) -> dict[Path, Path]:
        return {
            paths.model: self.model,
            paths.output_data: self.data,
            paths.checkpoints: self.checkpoints,
        }

    def _forget_last_run(self) -> None:
        self.disks.clear()
        self.compose_file.unlink(missing_ok=True)
        (self.hosts / ".installed").unlink(missing_ok=True)
        for folder in list(self.hosts.iterdir()):
            if _HOST.fullmatch(folder.name) and folder.is_dir():
                _forget_host(Paths(folder))
        for path in list((self.data / format.FOLDER).glob("*.json")):
            if _HOST.fullmatch(path.stem) and path.is_file():
                with path.open("rb") as file:
                    if isinstance(parse_record(file), format.Record):
                        path.unlink()


def _forget_host(paths: Paths) -> None:
    with suppress(JobError):
        channels = read_object(paths.config / config.CHANNELS)
        for link in list(paths.channels.glob("*")):
            if link.name in channels:
                _vacate(link)
    for link in (paths.code, paths.model, paths.output_data, paths.checkpoints):
        _vacate(link)
    configs = (config.HYPERPARAMETERS, config.RESOURCES, config.CHANNELS)
    for file in (paths.success, paths.failure, *(paths.config / name for name in configs)):
        file.unlink(missing_ok=True)
    # This is only a working copy of the stored compile cache, and torch may have changed since.
    shutil.rmtree(paths.base / CACHE_FOLDER, ignore_errors=True)
    for folder in (paths.config, paths.channels, paths.input, paths.output, paths.base):
        with suppress(OSError):
            folder.rmdir()


def _vacate(place: Path) -> None:
    """Remove our link, or the empty folder that Docker mounted on. Anything else is moved aside."""
    if place.is_symlink():
        place.unlink()
    elif place.is_dir() and not any(place.iterdir()):
        place.rmdir()
    elif place.exists():
        kept = Path(mkdtemp(prefix="earlier-", dir=place.parent), place.name)
        place.rename(kept)
        log.warning("This run needs %s. What was there is now %s.", place, kept)
