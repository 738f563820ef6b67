"""`trainlaunch bundle FILE` writes the bundle, and prints its SHA-256."""

import argparse
import hashlib
import os
from pathlib import Path

from trainlaunch.bundle.build import build_bundle
from trainlaunch.errors import JobError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="such as trainlaunch.pyz")
    parser.epilog = "`python FILE train` is then the entrypoint."


def main(options: argparse.Namespace) -> int:
    data, file = build_bundle(), Path(os.path.realpath(options.file))
    if file.exists() and not (file.is_file() and _may_replace(file)):
        raise JobError(f"{options.file} exists, and is not a bundle. Choose another name.")
    part = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            part.write_bytes(data)
            part.replace(file)
        finally:
            part.unlink(missing_ok=True)
    except OSError as error:
        raise JobError(
            f"Cannot write {options.file}: {error.strerror}. Check its folder and the free space."
        ) from None
    print(f"{hashlib.sha256(data).hexdigest()}  {options.file}")
    return 0


def _may_replace(file: Path) -> bool:
    """`trainlaunch bundle train.py` is an easy mistake, and must not cost the script."""
    return file.suffix == ".pyz" or not file.stat().st_size
