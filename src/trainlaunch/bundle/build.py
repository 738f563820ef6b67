"""Makes a bundle from the installed package. The same files give the same bytes, on any machine."""

import io
import re
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from trainlaunch.errors import JobError

_PACKAGE = Path(__file__).parents[1]
# This repeats a name in `startup`, which `sdk` cannot import because Windows lacks its signals.
_CARRIED = "_carried"
# The bundle carries these packages, which we need and AWS's images may lack.
_OTHERS = ("backports.tarfile", "nvidia-ml-py", "tomli")
_SUFFIXES = (".py", ".css", ".csv", ".html", ".json")
_LICENCE = re.compile(r"(LICEN[CS]E|COPYING|NOTICE).*")


def build_bundle() -> bytes:
    files = {"__main__.py": _PACKAGE / "bundle/boot.py"}
    for path in _PACKAGE.rglob("*"):
        if not path.name.startswith(".") and (path.suffix in _SUFFIXES or _is_licence(path.name)):
            files[f"trainlaunch/{path.relative_to(_PACKAGE).as_posix()}"] = path
    if not (_PACKAGE / _CARRIED).is_dir():
        for package in _OTHERS:
            files |= {f"trainlaunch/{_CARRIED}/{name}": path for name, path in _files_of(package)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in sorted(files):
            # Nothing is compressed, because different builds of zlib write different bytes.
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, files[name].read_bytes())
    return data.getvalue()


def _is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def _files_of(package: str) -> Iterator[tuple[str, Path]]:
    """Yield the modules and licences of an installed package, each with its name in the bundle."""
    try:
        listed = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        listed = []
    licences = [file for file in listed if _is_licence(file.name)]
    # nvidia-ml-py has its licence at the head of its one module, and a sample program beside it.
    if pynvml := [file for file in listed if file.name == "pynvml.py"]:
        listed = pynvml
    elif not licences:
        raise JobError(
            f"The bundle carries {package}, which is not installed here with its licence. "
            f"Run: pip install --ignore-installed {package}"
        )
    for file in licences:
        yield f"licences/{package}/{file.name}", Path(file.locate())
    for file in listed:
        if file.suffix == ".py":
            yield file.as_posix(), Path(file.locate())
