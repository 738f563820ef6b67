"""Reads the settings that pip would use: its files, its variables, and requirements' options."""

import configparser
import getopt
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trainlaunch.errors import JobError
from trainlaunch.job.documents import read_text
from trainlaunch.source.user_folders import home, own_config, shared_configs

# pip's other names for a setting. It takes the value of a "no-" name as it is, without negating it.
_ALIASES = {
    "default-timeout": "timeout",
    "no-build-isolation": "build-isolation",
    "no-compile": "compile",
    "no-dependencies": "no-deps",
    "no-user": "user",
    "pypi-url": "index-url",
    "require-venv": "require-virtualenv",
}
_SHORT = {"-i": "index-url", "-f": "find-links", "-r": "requirement", "-c": "constraint"}
_LONG = (
    "all-releases= constraint= editable= extra-index-url= find-links= index-url= no-binary= "
    "no-index no-require-hashes only-binary= only-final= pre prefer-binary requirement= "
    "require-hashes trusted-host= use-feature="
)
_ADDING_UP = ("extra-index-url", "trusted-host", "no-binary", "only-binary")
TRUE = ("1", "y", "yes", "t", "true", "on")
FALSE = ("0", "n", "no", "f", "false", "off")


class LeftToPip(Exception):
    """uv cannot do this install as pip would. The text says why."""


@dataclass
class PipSettings:
    """Values by pip's long option names, as text. Lists have spaces between their items."""

    values: dict[str, str] = field(default_factory=dict, repr=False)
    folders: list[str] = field(default_factory=list)
    """The projects that requirements files name by their folders."""
    has_hashes: bool = False

    def items(self, name: str) -> list[str]:
        return self.values.get(name, "").split()

    def add(self, name: str, item: str) -> None:
        self.values[name] = " ".join(dict.fromkeys([*self.items(name), item]))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name, str(default)).lower()
        if value not in TRUE + FALSE:
            raise LeftToPip(f"pip's setting {name} is neither true nor false")
        return value in TRUE

    def sources(self) -> int:
        """In how many places pip looks for a package."""
        indexes = 0 if self.flag("no-index") else 1 + len(self.items("extra-index-url"))
        return indexes + len(self.items("find-links"))


def read_pip_settings(
    environ: Mapping[str, str], code: Path, requirements: Path | None
) -> PipSettings:
    settings = PipSettings()
    for section in _sections(environ):
        for name, value in section.items():
            if value and name in ("no-binary", "only-binary"):
                settings.add(name, value)
            elif value:  # An empty variable does not undo a file's value.
                settings.values[_ALIASES.get(name, name)] = value
    for name in ("find-links", "constraint", "build-constraint"):
        if places := settings.items(name):
            settings.values[name] = " ".join(as_url(place, code) for place in places)
    reader = _Requirements(settings, environ, code)
    for constraints in settings.items("constraint"):
        reader.read_if_local(constraints, code)
    if requirements:
        reader.read(requirements)
    return settings


def as_url(place: str, folder: Path) -> str:
    """A URL has no spaces, and means the same in every folder."""
    return place if _is_url(place) else (folder / os.path.expanduser(place)).absolute().as_uri()


def local_path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def _is_url(place: str) -> bool:
    return bool(re.match(r"(https?|file):", place, re.IGNORECASE))


def _sections(environ: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """From the weakest to the strongest. [install] of any file beats [global] of every file."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _config_files(environ):
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8")
        except (configparser.Error, UnicodeDecodeError):
            raise LeftToPip(f"{path} is not a valid pip.conf in UTF-8") from None
        for name in filter(parser.has_section, sections):
            sections[name].update((_normal(key), value) for key, value in parser.items(name))
    yield from sections.values()
    yield {_normal(name[4:]): value for name, value in environ.items() if name.startswith("PIP_")}


def _normal(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _config_files(environ: Mapping[str, str]) -> list[str]:
    chosen = environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    folders = [*(f"{folder}/pip" for folder in shared_configs(environ)), "/etc"]
    if not os.path.exists(chosen):
        folders += [f"{home(environ)}/.pip", f"{own_config(environ)}/pip"]
    return [*(f"{folder}/pip.conf" for folder in (*folders, sys.prefix)), chosen]


@dataclass
class _Requirements:
    """Applies the options in requirements files. uv ignores some, and ranks others differently."""

    settings: PipSettings
    environ: Mapping[str, str]
    code: Path
    seen: set[str] = field(default_factory=set)

    def read_if_local(self, place: str, folder: Path) -> None:
        if path := local_path(as_url(place, folder)):
            self.read(path)

    def read(self, path: Path) -> None:
        if os.path.realpath(path) in self.seen:
            return
        self.seen.add(os.path.realpath(path))
        try:
            text = read_text(path)
        except JobError:
            raise LeftToPip(f"{path.name} is missing, or is not Unicode text") from None
        for line in re.sub(r"(^|\s)#.*", "", text, flags=re.M).replace("\\\n", "").splitlines():
            line = re.sub(r"\$\{([A-Z0-9_]+)\}", self._variable, line).strip()
            if line.startswith("-"):
                for name, value in self._options(line, path):
                    self._apply(name, value, path.parent)
            elif re.search(r"\s--hash\b", line):
                self.settings.has_hashes = True
            elif line.startswith((".", "/")) and os.path.isdir(self.code / line.partition("[")[0]):
                self.settings.folders.append(line)

    def _variable(self, match: re.Match[str]) -> str:
        return self.environ.get(match[1]) or match[0]

    def _options(self, line: str, path: Path) -> list[tuple[str, str]]:
        try:
            options, _ = getopt.gnu_getopt(shlex.split(line), "i:f:r:c:e:", _LONG.split())
        except (getopt.GetoptError, ValueError):
            raise LeftToPip(f"{path.name} has an option that uv does not know") from None
        return [(_SHORT.get(name, name.lstrip("-")), value) for name, value in options]

    def _apply(self, name: str, value: str, folder: Path) -> None:
        if name in ("requirement", "constraint"):
            self.read_if_local(value, folder)
        elif name == "find-links":
            beside = os.path.exists(folder / value)
            self.settings.add(name, as_url(value, folder if beside else self.code))
        elif name in _ADDING_UP:
            self.settings.add(name, value)
        elif name not in ("e", "editable"):
            if name == "index-url":  # It replaces all indexes so far.
                self.settings.values.pop("extra-index-url", None)
            self.settings.values[name] = value or "1"
