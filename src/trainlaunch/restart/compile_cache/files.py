"""The files of a compile cache, and those among them that would break the next job."""

import getpass
import os
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

from trainlaunch.job.paths import make_private

# Each file's size and time of change, by its path in the cache.
Listing = dict[str, tuple[int, int]]

# Of a 64-bit ELF header: the magic, and the offset, entry size and length of the section table.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH2x")
_HEADERS = "precompiled_headers"


def list_files(folder: Path) -> Listing:
    listing = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if not name.endswith(".lock")):
            with suppress(OSError):
                status = path.stat()
                listing[str(path.relative_to(folder))] = status.st_size, status.st_mtime_ns
    return listing


def remove_unfinished(folder: Path) -> None:
    """Clear up after compilers that were killed. None may be running."""
    # Inductor links in place, and takes any library that exists as finished.
    for library in folder.glob("inductor/*/*.so"):
        with suppress(OSError):
            if not _is_whole(library):
                library.unlink()
    # GCC writes this mark last. Clang's headers lack it, and would not survive being copied.
    for header in folder.glob("headers/*.gch"):
        with suppress(OSError), header.open("rb") as file:
            if file.read(4) != b"gpch":
                header.unlink()
    # Neuron waits for the owner of a lock, and does not try a failed graph again.
    for lock in list(folder.glob("neuron/*/MODULE_*/*.lock")):
        with suppress(OSError):
            lock.unlink()
    for module in list(folder.glob("neuron/*/MODULE_*")):
        if not any(module.glob("*.neff")):
            shutil.rmtree(module, ignore_errors=True)


def link_headers(folder: Path) -> Path | None:
    """Lead Inductor's precompiled C++ headers into the cache, and return the link that does so.

    No variable moves them, and Inductor builds them again even when every kernel is cached.
    """
    with suppress(OSError, KeyError):
        link = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}", _HEADERS)
        (folder / "headers").mkdir(exist_ok=True)
        make_private(link.parent)
        link.symlink_to(folder / "headers")
        return link
    return None


def _is_whole(library: Path) -> bool:
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    magic, offset, entry_size, entries = _ELF_HEADER.unpack(header)
    return bool(magic == b"\x7fELF" and offset + entry_size * entries <= library.stat().st_size)
