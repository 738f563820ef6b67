"""Makes a fork of the template into what `python SCRIPT` or `python -m MODULE` would have been."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from typing import NoReturn

from trainlaunch.inrank import import_log, scout
from trainlaunch.inrank.as_main import run_as_main, script_folder
from trainlaunch.warm.shelf import Shelf
from trainlaunch.warm.torchrun import await_first_host
from trainlaunch.warm.variables_in_code import set_before

# torch and the libraries under it read these as they load. docs/restarts.md has the same list.
_IMPORT_TIME = ("ATEN_", "GOMP_", "KMP_", "MKL_", "NPY_", "OMP_", "OPENBLAS_", "PYTORCH_", "TORCH_")
_READ_LATER: tuple[str, ...] = ("TORCH_NCCL_", "TORCH_HOME")
# Lightning and scikit-learn set these as they are imported.
_READ_LATER += ("PYTORCH_NVML_BASED_CUDA_CHECK", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")
_PRELOADED = ("torch", "numpy")


def become(argv: list[str], env: dict[str, str]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    pid, cwd, at_import = os.getpid(), os.getcwd(), _import_time(os.environ)

    def start_cold(why: str) -> NoReturn:
        sys.stdout.flush()
        os.write(2, f"trainlaunch: Rank {env.get('RANK')} starts cold: {why}.\n".encode())
        os.chdir(cwd)
        os.execve(argv[0], argv, env)

    def check_variables() -> None:
        changed = at_import.items() ^ _import_time(os.environ).items()
        # A child of the script, or its atexit, must never run it again.
        if changed and os.getpid() == pid and threading.main_thread().is_alive():
            start_cold(f"torch reads {min(changed)[0]} as it loads, and that was changed")

    take_command(argv, env)
    # Only a rank has a probe. The other kind of child is torchrun.
    if scout.VARIABLE in env:
        if why := enter_code(argv):
            start_cold(why)
        # Where the source shows it, no line of the script need run twice.
        names = set_before(_PRELOADED, _source_of(argv), surely=import_log.VARIABLE not in env)
        for name in filter(is_read_at_import, names):
            start_cold(f"torch reads {name} as it loads, and the script sets it")
        _reseed()
        start_scout()
        _hide(check_variables)
    else:
        await_first_host(argv)
    run_as_main(module_of(argv), argv[1])


def module_of(argv: list[str]) -> str | None:
    return argv[2] if argv[1] == "-m" else None


def take_command(argv: list[str], env: dict[str, str]) -> None:
    sys.orig_argv = argv
    sys.argv = ["-m", *argv[3:]] if module_of(argv) else argv[1:]
    os.environ.clear()
    os.environ.update(env)


def enter_code(argv: list[str]) -> str | None:
    """Put the user's code on the path. Say why this Python cannot stand for a new one."""
    first = [e for e in os.environ.get("PYTHONPATH", "").split(os.pathsep) if e != scout.SITE][:1]
    # The code folder leads that path, but not in a job of ModelTrainer's.
    code = [entry for entry in first if entry and os.path.realpath(entry) == os.getcwd()]
    sys.path[:0] = folders = [script_folder(module_of(argv), argv[1]), *code]
    shadowed = _shadowed(folders)
    return shadowed and f"the code has its own {shadowed}"


def has_pth() -> bool:
    return any(os.path.exists(f"{entry}/trainlaunch.pth") for entry in sys.path)


def start_scout() -> None:
    scout.start(has_pth=has_pth())


def is_read_at_import(name: str) -> bool:
    return name.startswith(_IMPORT_TIME) and not name.startswith(_READ_LATER)


def _import_time(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if is_read_at_import(name)}


def _source_of(argv: list[str]) -> str:
    module = module_of(argv)
    return f"{module.replace('.', '/')}.py" if module else argv[1]


def _shadowed(folders: list[str]) -> str | None:
    """Name a module of the code's that a new Python would import in place of a loaded one."""
    loaded = sys.modules.keys() - {"__main__"} | {"sitecustomize"}
    for folder in folders:
        for file in os.listdir(folder):
            is_package = os.path.exists(os.path.join(folder, file, "__init__.py"))
            if file.removesuffix(".py") in loaded and (is_package or file.endswith(".py")):
                return file
    return None


def _reseed() -> None:
    """Python's `random` does this by itself after a fork."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _hide(on_import: Callable[[], None]) -> None:
    """Hide the loaded packages until the script imports them, to learn when it does."""

    def show(name: str) -> None:
        package = name.partition(".")[0]
        if package not in shown:
            on_import()
        # torch needs numpy back too. Importing numpy alone leaves torch for later.
        shown.update(_PRELOADED if package == "torch" else [package])
        shelf.show(name for name in names if name.partition(".")[0] in shown)

    shown: set[str] = set()
    names = [name for name in sys.modules if name.partition(".")[0] in _PRELOADED]
    shelf = Shelf(names, show)
