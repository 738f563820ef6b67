"""Reads and changes a host's checkpoint folder. No link is followed, so no name leads outside."""

import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.folders import walk
from trainlaunch.job.compile_cache import CACHE_FOLDER, TORCH_NEURON_CACHES
from trainlaunch.job.job import Job
from trainlaunch.restart.checkpoints.catalog import FileKind, parents

# Our temporary files begin with the first of these. The second makes SageMaker's sync skip them.
OURS, _IGNORED = ".trainlaunch-sharing-", ".sagemaker-ignore"
# SageMaker's sync puts empty files with these endings beside the files that it uploads.
_MARKERS = ".sagemaker-uploading", ".sagemaker-uploaded"
_CACHE_VARIABLES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NEURON_COMPILE_CACHE_URL"),
    *TORCH_NEURON_CACHES,
)
_KINDS = {stat.S_IFREG: FileKind.FILE, stat.S_IFLNK: FileKind.LINK, stat.S_IFDIR: FileKind.FOLDER}
# File times advance in ticks of 1 to 10 ms, or of 1 s on a few file systems.
_TICK, _MOST_TICKS = 0.001, 2000

# Long work calls this often, to show the leader that the host has not stalled.
Heartbeat = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Stamp:
    """What `lstat` says. Two stamps are equal if the file was not written in between."""

    kind: FileKind | None
    inode: int
    size: int
    mtime: int
    ctime: int = field(compare=False)
    mode: int = field(compare=False)

    @classmethod
    def of(cls, status: os.stat_result, size: int | None = None) -> "Stamp":
        kind = _KINDS.get(stat.S_IFMT(status.st_mode))
        size = status.st_size if size is None else size
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(kind, status.st_ino, size, *times, status.st_mode & 0o777)


def temporary(label: str) -> str:
    return OURS + label + _IGNORED


@dataclass(frozen=True)
class Folder:
    root: Path
    # These are never shared: compile caches, and folders that were unreadable at the job's start.
    skipped: set[str] = field(default_factory=lambda: {CACHE_FOLDER})

    @classmethod
    def of(cls, job: Job) -> "Folder":
        root = job.paths.read_checkpoint_folder().absolute()
        places = filter(None, map(job.environ.get, _CACHE_VARIABLES))
        caches = (os.path.relpath(os.path.realpath(place), root.resolve()) for place in places)
        return cls(root, {CACHE_FOLDER, ".triton", *caches} - {"."})

    def admits(self, name: str) -> bool:
        """Say whether a scan could have found this name, which has come from another host."""
        with suppress(UnicodeError):
            return (
                b"\0" not in os.fsencode(name)
                and os.fsdecode(os.fsencode(name)) == name
                and not any(p in ("", ".", "..") or p.startswith(OURS) for p in name.split("/"))
                and self.skipped.isdisjoint((name, *parents(name)))
            )
        return False

    def scan(self, beat: Heartbeat, *, at_start: bool = False) -> dict[str, Stamp]:
        """List the files, links and folders. A folder comes before its contents."""

        def enter(name: str) -> bool:
            if at_start and not os.access(self.root / name, os.R_OK | os.X_OK):
                self.skipped.add(name)  # For example, only root can read lost+found.
            return self._is_shared(name)

        found, sizes = {}, Counter[str]()
        if at_start and not os.access(self.root, os.R_OK | os.X_OK):
            return {}
        for name, status in walk(self.root, enter, strict=True):
            beat()
            sizes[os.path.dirname(name)] += 1
            if self._is_shared(name) and stat.S_IFMT(status.st_mode) in _KINDS:
                found[name] = status
            elif at_start and os.path.basename(name).startswith(OURS):
                with suppress(OSError):  # A host that died while it was sharing has left this file.
                    os.unlink(self.root / name)
        return {
            name: Stamp.of(status, sizes[name] if stat.S_ISDIR(status.st_mode) else None)
            for name, status in found.items()
        }

    def _is_shared(self, name: str) -> bool:
        is_temporary = os.path.basename(name).startswith(OURS) or name.endswith(_MARKERS)
        return not is_temporary and name not in self.skipped

    def read_link(self, name: str) -> tuple[str, bool]:
        """Return the link's target, and whether `root` was cut from the start of that target."""
        target = os.readlink(self.root / name)
        for root in (self.root, self.root.resolve()):
            if f"{target}/".startswith(f"{root}/"):
                return target.removeprefix(str(root)), True
        return target, False

    @contextmanager
    def locate(self, name: str) -> Iterator[tuple[int, str]]:
        """Yield a descriptor of the folder that holds `name`, and the last part of `name`."""
        *folders, base = name.split("/")
        parent = os.open(self.root, os.O_DIRECTORY)
        try:
            for part in folders:
                outer = parent
                parent = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
                os.close(outer)
            yield parent, base
        except OSError as error:
            error.filename = error.filename and name
            raise
        finally:
            os.close(parent)

    def open(self, name: str, flags: int) -> int:
        with self.locate(name) as (parent, base):
            # Without O_NONBLOCK, a FIFO that has taken the name would block us for ever.
            return os.open(base, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=parent)

    def require(self, name: str, stamp: Stamp | None) -> None:
        """Raise if the file has been written since the scan. A `stamp` of None expects no file."""
        found = None
        with suppress(FileNotFoundError), self.locate(name) as (parent, base):
            found = Stamp.of(os.lstat(base, dir_fd=parent))
        if found != stamp:
            raise OSError(f"{name!r} has changed since the attempt ended")

    def remove(self, name: str, stamp: Stamp) -> None:
        """Remove a file, or a folder that holds nothing but SageMaker's markers."""
        with self.locate(name) as (parent, base):
            if stamp.kind is not FileKind.FOLDER:
                self.require(name, stamp)
                os.unlink(base, dir_fd=parent)
                return
            for marker in os.listdir(self.root / name):
                if marker.endswith(_MARKERS):
                    with suppress(FileNotFoundError), self.locate(f"{name}/{marker}") as (inner, _):
                        os.unlink(marker, dir_fd=inner)
            os.rmdir(base, dir_fd=parent)

    def restamp(self, name: str, mode: int, mtime: int, least_ctime: int) -> int:
        """Set the mode and the mtime, and return the ctime.

        A ctime cannot be set, so the file is touched until its ctime has reached `least_ctime`.
        """
        with self.locate(name) as (parent, base):
            found = Stamp.of(os.lstat(base, dir_fd=parent))
            if found.mode != mode and found.kind is not FileKind.LINK:
                os.chmod(base, mode, dir_fd=parent)
            elif found.mtime == mtime and found.ctime >= least_ctime:
                return found.ctime
            for _ in range(_MOST_TICKS):
                os.utime(base, ns=(mtime, mtime), dir_fd=parent, follow_symlinks=False)
                if (ctime := Stamp.of(os.lstat(base, dir_fd=parent)).ctime) >= least_ctime:
                    return ctime
                time.sleep(_TICK)
        raise OSError(f"the ctime of {name!r} does not advance")
