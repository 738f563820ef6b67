"""What a forked rank and a ready rank must do that a new Python does as it starts."""

import os
import sys
from collections.abc import Mapping, Sequence

from trainlaunch.probe import bootstrap
from trainlaunch.probe.as_main import module_of, script_folder


def code_folders(argv: Sequence[str], env: Mapping[str, str], cwd: str) -> list[str]:
    """The entries of a rank's `sys.path` that our own Pythons do not have."""
    first = [e for e in env.get("PYTHONPATH", "").split(os.pathsep) if e != bootstrap.SITE][:1]
    # The code folder leads that path, but not in a job of ModelTrainer's.
    code = [entry for entry in first if entry and os.path.realpath(entry) == cwd]
    return [cwd if module_of(argv) else script_folder(None, os.path.join(cwd, argv[1])), *code]


def enter_code(argv: Sequence[str]) -> str | None:
    """Put the user's code on the path. Say why this Python cannot stand for a new one, if so."""
    sys.path[:0] = folders = code_folders(argv, os.environ, os.getcwd())
    loaded = sys.modules.keys() - {"__main__"} | {"sitecustomize"}
    for folder in folders:
        for file in os.listdir(folder):
            is_package = os.path.exists(os.path.join(folder, file, "__init__.py"))
            if file.removesuffix(".py") in loaded and (is_package or file.endswith(".py")):
                return f"the code has its own {file}"
    return None


def has_pth() -> bool:
    return any(os.path.exists(f"{entry}/trainlaunch.pth") for entry in sys.path)


def start_probe() -> None:
    bootstrap.start(has_pth=has_pth())
