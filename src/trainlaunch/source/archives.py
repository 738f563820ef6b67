"""Unpacks a tar or zip archive, and reads it to its end so that damage anywhere is noticed.

The standard library writes the files. `Destination` decides which members it is given.
"""

import contextlib
import math
import os
import stat
import time
import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import IO, cast

from trainlaunch.errors import JobError
from trainlaunch.source.extraction_filter import Destination, tarfile
from trainlaunch.source.progress import progress

# The most bytes that may be read for one member's headers, or after the last member.
_MAX_READ = 2**24
_SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zip", ".zst", ".7z", ".rar")
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}


def is_archive(file: IO[bytes], name: str) -> bool:
    head = _head(file)
    return (
        name.lower().endswith(_SUFFIXES)
        or head.startswith((*_ZIP_MAGIC, *_DECOMPRESSORS))
        or head[257:263] in (b"ustar\0", b"ustar ")
    )


def unpack(file: IO[bytes], name: str, folder: Path) -> None:
    """Fill the empty `folder`. The content decides the format, not the name."""
    size = file.seek(0, os.SEEK_END)
    destination = Destination(folder, name)
    try:
        with progress("Unpacking the code") as show:
            if not size:
                raise EOFError("the file is empty")
            read = _read_zip if _head(file).startswith(_ZIP_MAGIC) else _read_tar
            read(file, destination, lambda: show(file.tell(), size))
            destination.finish()
    except Exception as error:
        # Damage raises errors of many types. An OSError with a number is from the disk instead.
        if isinstance(error, JobError) or getattr(error, "errno", None):
            raise
        raise JobError(
            f"The code archive {name} is damaged or of an unknown kind: {str(error)[:300]}. "
            "Pack the code again as .tar.gz, .tar or .zip, without a password, and upload it."
        ) from None


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    return head


class _TarStream:
    """Watches what tarfile reads, to make up for two of its habits.

    tarfile takes a bad header for the end of the archive, and only the last block that it read
    tells the two apart. It also reads a whole header into memory, whatever size the header claims.
    """

    def __init__(self, stream: IO[bytes], tick: Callable[[], None]) -> None:
        self._stream = stream
        self._tick = tick
        self.seek = stream.seek
        self.tell = stream.tell
        self.seekable = stream.seekable
        self.last_read = b""
        # This many more bytes may be read.
        self.room: float = _MAX_READ

    def read(self, size: int) -> bytes:
        self.room -= size
        if size < 0 or self.room < 0:
            raise tarfile.ReadError("a header has an impossible size")
        self._tick()
        self.last_read = self._stream.read(size)
        return self.last_read


def _read_tar(file: IO[bytes], destination: Destination, tick: Callable[[], None]) -> None:
    head = _head(file)
    codec = next((name for magic, name in _DECOMPRESSORS.items() if head.startswith(magic)), None)
    with import_module(codec).open(file) if codec else contextlib.nullcontext(file) as plain:
        stream = _TarStream(plain, tick)
        with tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # Or all headers stay in memory.
                if member.size < 0:
                    raise tarfile.ReadError("a header has an impossible size")
                stream.room = math.inf
                tar.extract(
                    member, destination.root, filter=lambda member, _: destination.admit(member)
                )
                stream.room = _MAX_READ
        # A compressed archive may lack the end marker, because its checksum shows it is whole.
        if stream.last_read != bytes(tarfile.BLOCKSIZE) and (stream.last_read or not codec):
            raise tarfile.ReadError("it is cut short, or has a bad header")
        rest = plain.read(_MAX_READ)  # This reaches the checksum, which is at the very end.
        if len(rest) == _MAX_READ or (not codec and rest.strip(b"\0")):
            raise tarfile.ReadError("it goes on after its end marker")


def _read_zip(file: IO[bytes], destination: Destination, tick: Callable[[], None]) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        destination.check_limits(len(members), sum(member.file_size for member in members))
        for member in members:
            tick()
            if member.flag_bits & 1:
                raise zipfile.BadZipFile(f"{member.filename!r} is encrypted")
            if member.header_offset < 0:
                raise zipfile.BadZipFile("a part of it is missing")
            if admitted := destination.admit(_as_tar_member(archive, member)):
                member.filename = admitted.name + "/" * admitted.isdir()
                path = archive.extract(member, destination.root)
                if admitted.isreg():  # zipfile keeps neither modes nor times.
                    os.chmod(path, admitted.mode)
                    os.utime(path, (admitted.mtime, admitted.mtime))


def _as_tar_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tarfile.TarInfo:
    """Describe a zip member as a tar member, so that one filter serves both formats."""
    twin, mode = tarfile.TarInfo(_zip_name(member)), member.external_attr >> 16
    twin.mode, twin.mtime = mode & 0o777 or 0o644, time.mktime((*member.date_time, 0, 0, -1))
    # Opening a member checks its name against the second copy that a zip file keeps.
    with archive.open(member) as content:
        if twin.name.endswith(("/", "\\")) or stat.S_ISDIR(mode):
            twin.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(mode):
            twin.type, twin.linkname = tarfile.SYMTYPE, os.fsdecode(content.read(4096))
        else:
            twin.size = member.file_size
    return twin


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without the flag that says so."""
    if not member.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode("utf-8")
    return member.filename
