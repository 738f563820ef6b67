"""A Python with the tests' packages, but for trainlaunch and what AWS's images may lack."""

import sysconfig
import venv
from pathlib import Path

_LACKING = (
    "trainlaunch",
    "__editable__",
    "backports",
    "pynvml",
    "nvidia_ml_py",
    "tomli",
    "tqdm",
    "yaml",
)


def make_bare_python(folder):
    """Give the folder of its programs."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(_LACKING):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin"
