"""Finds aws-ofi-nccl, NCCL's plugin for EFA, and the settings that NCCL needs to find it too."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "NCCL_NET_PLUGIN"
_LIBRARIES = "libnccl-net*.so"
# The values of the variable that we try, starting with none. NGC's images need one of the names.
_NAMES = ("", "ofi", "aws-ofi")
# These folders hold only the plugin, so adding one to LD_LIBRARY_PATH changes no other library.
_OWN_FOLDERS = (
    "opt/amazon/ofi-nccl/lib*",
    "opt/amazon/ofi-nccl/lib/*-linux-gnu",
    "opt/amazon/aws-ofi-nccl/lib*",
    "opt/aws-ofi-nccl/lib*",
    "opt/aws-ofi-nccl/install/lib",
)
_SHARED_FOLDERS = ("opt/conda/lib", "usr/local/lib*", "usr/lib64", "usr/lib/*-linux-gnu")
# The plugin logs its name and version, so the text is in the library.
_BANNER = re.compile(rb"aws-ofi-nccl ((\d+)\.(\d+)[\w.-]*|git-\w+|GitHub-dev)")
# A development build has no version number, and is at least this release.
_UNNUMBERED = (1, 7)


@dataclass(frozen=True)
class Plugin:
    library: Path
    # The version as the plugin logs it, and the oldest release that it can be. Empty if unknown.
    label: str
    version: tuple[int, ...]
    # What must be added for NCCL to find it: the variable's value, and a folder on LD_LIBRARY_PATH.
    name: str
    folder: str


def find_plugin(environ: Mapping[str, str], root: Path) -> Plugin | None:
    """The plugin that a job can use. None if there is none, or the user has chosen another."""
    chosen = chosen_plugin(environ, root)
    return _first(environ, root, _NAMES if chosen is None else tuple(chosen.split(",")), chosen)


def installed_plugin(environ: Mapping[str, str], root: Path) -> Plugin | None:
    """The plugin that is installed, whatever the user has chosen."""
    return _first(environ, root, _NAMES, None)


def chosen_plugin(environ: Mapping[str, str], root: Path) -> str | None:
    """The user's value for the variable, from the environment or NCCL's configuration files."""
    if VARIABLE in environ:
        return environ[VARIABLE]
    own = environ.get("NCCL_CONF_FILE") or f"{environ.get('HOME', root / 'root')}/.nccl.conf"
    for file in (Path(own), root / "etc/nccl.conf"):
        if line := re.search(rf"^{VARIABLE}=([^\r\n]*)", os.fsdecode(_read(file)), re.MULTILINE):
            return line[1]
    return None


def file_names(name: str) -> tuple[str, ...]:
    """What NCCL tries to open for one value of the variable."""
    return (name, f"libnccl-net-{name}.so") if name else ("libnccl-net.so",)


def _first(
    environ: Mapping[str, str], root: Path, names: tuple[str, ...], chosen: str | None
) -> Plugin | None:
    searched = list(_searched(environ, root))
    own = [path for pattern in _OWN_FOLDERS for path in root.glob(f"{pattern}/{_LIBRARIES}")]
    shared = [path for pattern in _SHARED_FOLDERS for path in root.glob(f"{pattern}/{_LIBRARIES}")]
    for name in names:
        found = [path for path in (*searched, *own, *shared) if path.name in file_names(name)]
        # The dynamic loader takes the first file of a name, even if it is another vendor's.
        for library in [Path(name)] if "/" in name else found[:1]:
            content = _read(library)
            banner = _BANNER.search(content)
            if banner or b"NET/OFI" in content or (content and library in own):
                unsearched = library in own and library not in searched and "/" not in name
                return Plugin(
                    library,
                    label=banner[1].decode() if banner else "",
                    version=_version(banner) if banner else (),
                    name=name if chosen is None else "",
                    folder=str(library.parent) if unsearched else "",
                )
    return None


def _searched(environ: Mapping[str, str], root: Path) -> Iterator[Path]:
    """The plugins that the dynamic loader finds by name, in the order in which it searches."""
    for folder in filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")):
        with suppress(OSError):
            yield from Path(folder).glob(_LIBRARIES)
    cache = _read(root / "etc/ld.so.cache")
    for path in re.findall(rb"/([\w./+-]*/libnccl-net[\w-]*\.so)\0", cache):
        if os.path.exists(library := root / path.decode()):
            yield library


def _version(banner: re.Match[bytes]) -> tuple[int, ...]:
    return (int(banner[2]), int(banner[3])) if banner[2] else _UNNUMBERED


def _read(file: Path) -> bytes:
    with suppress(OSError):
        return file.read_bytes()
    return b""
