"""Knows the files that compilers leave in a cache, and those that would break the next job."""

import getpass
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

from trainlaunch.folders import Snapshot, snapshot
from trainlaunch.job.paths import make_private

# This reads a 64-bit ELF header's magic, and the offset, entry size and length of its sections.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH2x")
_HEADERS = "precompiled_headers"


def list_files(folder: Path) -> Snapshot:
    """List the files that are worth storing, which are all but the compilers' locks."""
    return {name: stamp for name, stamp in snapshot(folder).items() if not name.endswith(".lock")}


def remove_unfinished(folder: Path) -> None:
    """Remove what killed compilers have left. Call this only while no compiler runs."""
    # Inductor writes a library under its final name, and takes any that exists to be finished.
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
    """Link the folder of Inductor's precompiled C++ headers into the cache, and return the link.

    No variable moves that folder, and Inductor needs the headers even if every kernel is cached.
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
