"""A host's checkpoint folder. Nothing here follows a link, so no name leads out of it."""

import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.checkpoints.ledger import Entry, Scan, Stamp, parents
from trainlaunch.compile_cache.location import CACHE_FOLDER, TORCH_NEURON_CACHES
from trainlaunch.job.job import Job

# How our own files in the folder begin. They last only while the hosts share.
OURS = ".trainlaunch-sharing-"
_CACHE_VARIABLES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NEURON_COMPILE_CACHE_URL"),
    *TORCH_NEURON_CACHES,
)


class CannotShare(Exception):
    """Its text says why, and on which host."""


def stamp_of(status: os.stat_result) -> Stamp:
    kind, permissions = stat.S_IFMT(status.st_mode), status.st_mode & 0o777
    return Stamp(
        status.st_ino, status.st_size, status.st_mtime_ns, kind, status.st_ctime_ns, permissions
    )


@dataclass(frozen=True)
class Folder:
    root: Path
    # The names of compile caches in it.
    skipped: Collection[str] = (CACHE_FOLDER,)

    @classmethod
    def of(cls, job: Job) -> "Folder":
        root = Path(os.path.realpath(job.paths.read_checkpoint_folder()))
        places = filter(None, map(job.environ.get, _CACHE_VARIABLES))
        caches = (os.path.relpath(os.path.realpath(place), root) for place in places)
        return cls(root, {CACHE_FOLDER, ".triton", *caches} - {"."})

    def admits(self, name: str) -> bool:
        """Whether a scan could have given this name."""
        with suppress(UnicodeError):
            return (
                b"\0" not in os.fsencode(name)
                and os.fsdecode(os.fsencode(name)) == name
                and not any(p in ("", ".", "..") or p.startswith(OURS) for p in name.split("/"))
                and not any(part in self.skipped for part in (name, *parents(name)))
            )
        return False

    def scan(self, known: Collection[str] = (), *, tidy: bool = False) -> Scan:
        """`known` folders must be readable, or their files would seem deleted.

        With `tidy`, remove what a host that died while sharing has left.
        """
        scan, pending = Scan(), [""]
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(self.root / folder) as listing:
                    items = list(listing)
                scan.folders[folder] = stamp_of(os.stat(self.root / folder))
            except FileNotFoundError:
                continue
            except PermissionError:
                if folder in known:
                    raise
                continue
            for item in items:
                name = os.path.join(folder, item.name)
                if item.name.startswith(OURS):
                    if tidy:
                        with suppress(OSError):
                            os.unlink(item)
                elif name in self.skipped:
                    pass
                elif item.is_dir(follow_symlinks=False):
                    pending.append(name)
                else:
                    with suppress(FileNotFoundError):
                        scan.files[name] = stamp_of(item.stat(follow_symlinks=False))
                        if not os.access(item, os.R_OK):
                            scan.unreadable.add(name)
        return scan

    @contextmanager
    def enter(self, name: str, make: Mapping[str, Entry] | None = None) -> Iterator[int]:
        """A descriptor of the folder `name`. With `make`, missing ones are made, in its modes."""
        descriptor, reached = os.open(self.root, os.O_DIRECTORY), ""
        try:
            for part in filter(None, name.split("/")):
                reached = os.path.join(reached, part)
                if make is not None:
                    mode = make[reached].permissions | 0o700 if reached in make else 0o777
                    with suppress(FileExistsError):
                        os.mkdir(part, mode, dir_fd=descriptor)
                outer = descriptor
                descriptor = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
                os.close(outer)
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, name: str, stamp: Stamp, chunk_size: int) -> Iterator[bytes]:
        folder, base = os.path.split(name)
        with self.enter(folder) as parent:
            # Without O_NONBLOCK, a FIFO that has taken the name would hold us for ever.
            descriptor = os.open(base, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            while stamp_of(os.fstat(descriptor)) == stamp:
                if not (chunk := os.read(descriptor, chunk_size)):
                    return
                yield chunk
            raise OSError(f"{name!r} has changed since the attempt ended")
        finally:
            os.close(descriptor)

    def remove(self, name: str, stamp: Stamp) -> None:
        """Also the folders that this empties, as a script would take them for checkpoints."""
        folder, base = os.path.split(name)
        with self.enter(folder) as parent:
            require_unchanged(parent, name, stamp)
            os.unlink(base, dir_fd=parent)
        with suppress(OSError):
            for folder, base in map(os.path.split, parents(name)):
                with self.enter(folder) as parent:
                    os.rmdir(base, dir_fd=parent)


def require_unchanged(parent: int, name: str, stamp: Stamp | None) -> None:
    """Raise if something has written the file since the scan. None stands for no file."""
    found = None
    with suppress(FileNotFoundError):
        found = stamp_of(os.lstat(os.path.basename(name), dir_fd=parent))
    if found != stamp:
        raise OSError(f"{name!r} has changed since the attempt ended")
