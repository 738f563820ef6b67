"""Tells the user's own modules from those of third parties."""

import json
import os
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

_INSTALLED = (".dist-info", ".egg-info", ".egg-link", ".pth", ".py", ".so")


class Ownership:
    """Third parties' code is what has been installed, and what else on the path is `named`."""

    def __init__(
        self, job_folders: Sequence[str], named: Sequence[str], path: Sequence[str]
    ) -> None:
        own = [os.path.realpath(folder) for folder in job_folders]
        path = [os.path.realpath(entry) for entry in path]
        outside = [entry for entry in path if not _is_in(entry, own)]
        packages = {name.partition(".")[0] for name in named}
        self._libraries = [
            *(entry for entry in path if entry.endswith("-packages")),
            # As `pip install --target` leaves it.
            *(entry for entry in outside if any(Path(entry).glob("*.dist-info"))),
            *(f"{at}/{name}{end}" for at in outside for name in packages for end in ("", ".py")),
            *(entry for entry in path if entry.endswith("lib-dynload")),
            os.path.dirname(os.path.realpath(os.__file__)),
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
        listings = map(os.listdir, filter(os.path.isdir, self._libraries))
        return [{name for name in names if name.endswith(_INSTALLED)} for names in listings]


def _is_in(path: str, folders: list[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _installed_from(folders: list[str]) -> Iterator[str]:
    """The files of projects that were installed from the user's source."""
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        source = os.path.realpath(unquote(urlparse(origin.get("url", "")).path))
        if "dir_info" in origin and _is_in(source, folders):
            yield from (os.path.realpath(str(file.locate())) for file in distribution.files or ())
