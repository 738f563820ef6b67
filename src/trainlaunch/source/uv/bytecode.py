"""Compiles what uv has just installed. Else every rank would, and all at the same time."""

import csv
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.source.install_commands import Commands

_FILES_PER_WORKER = 50
# compileall's own workers take only folders.
_PROGRAM = """
import compileall, concurrent.futures, functools, multiprocessing, os, sys
with open(sys.argv[1], "rb") as listing:
    files = os.fsdecode(listing.read()).split("\\0")
fork = multiprocessing.get_context("fork")
with concurrent.futures.ProcessPoolExecutor(int(sys.argv[2]), fork) as pool:
    pool.map(functools.partial(compileall.compile_file, force=True, quiet=2), files, chunksize=8)
"""


def records(folders: Iterable[Path]) -> dict[Path, int]:
    """The list of files of each installed package, and when that was written."""
    return {
        record: record.lstat().st_ctime_ns
        for folder in folders
        for record in folder.glob("*.dist-info/RECORD")
    }


async def compile_new(
    before: Mapping[Path, int], folders: Iterable[Path], commands: Commands, scratch: Path
) -> None:
    """As under pip, a file that does not compile fails nothing until it is imported."""
    files = await in_background(lambda: _modules(before, records(folders)))
    if files:
        listing = scratch / "installed-modules"
        listing.write_bytes(os.fsencode("\0".join(files)))
        workers = min(len(os.sched_getaffinity(0)), len(files) // _FILES_PER_WORKER + 1)
        argv = (sys.executable, "-S", "-Wignore", "-c", _PROGRAM, str(listing), str(workers))
        await commands.run("the bytecode compiler", argv, commands.environ, scratch)


def _modules(before: Mapping[Path, int], after: Mapping[Path, int]) -> list[str]:
    """Without the packages' own tests, which no script imports and which can be half of all."""
    files: list[str] = []
    for record, _ in after.items() - before.items():
        with suppress(OSError), record.open(encoding="utf-8", errors="replace") as rows:
            names = (row[0] for row in csv.reader(rows) if row)
            files += (
                os.path.join(record.parent.parent, name)
                for name in names
                if name.endswith(".py") and "/tests/" not in name and not name.startswith("../")
            )
    return files
