"""Tells the user's own modules from those of third parties."""

import json
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse


class Ownership:
    """Third parties' code is on the path that Python starts with, outside the job's folders."""

    def __init__(self, job_folders: list[str]) -> None:
        own = [os.path.realpath(folder) for folder in job_folders]
        self._libraries = [
            entry
            for entry in map(os.path.realpath, sys.path)
            if entry.endswith("-packages") or not _is_in(entry, own)
        ]
        self._own = [*own, *_installed_from(own)]

    def is_users(self, file: str) -> bool:
        """The nearest folder decides, as either kind may lie inside the other."""
        path = Path(os.path.realpath(file))
        for folder in map(str, (path, *path.parents)):
            if folder in self._own or folder in self._libraries:
                return folder in self._own
        # An environment may be made of links into a store.
        return not _is_in(file, self._libraries)

    def installed(self) -> list[set[str]]:
        """It changes when a package is installed, upgraded or removed."""
        folders = filter(os.path.isdir, self._libraries)
        return [set(os.listdir(folder)) - {"__pycache__"} for folder in folders]


def _is_in(path: str, folders: list[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _installed_from(folders: list[str]) -> Iterator[str]:
    """The files of projects that were installed from the user's source."""
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        source = os.path.realpath(unquote(urlparse(origin.get("url", "")).path))
        if "dir_info" in origin and _is_in(source, folders):
            yield from (os.path.realpath(str(file.locate())) for file in distribution.files or ())
