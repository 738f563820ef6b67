"""A bundle's `__main__.py`. It unpacks the package, since ranks load some of its files by path.

This file keeps to old syntax, so that it can tell an old Python that it is too old.
"""

import hashlib
import os
import signal
import stat
import sys
import zipfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import NoReturn

_OLDEST = (3, 10)
_BASE = os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml"
_IS_JOB = sys.argv[1:2] == ["train"]
# Every job needs these modules, each from the package named. sagemaker-training brings boto3 and
# retrying.
_NEEDED = {"sagemaker_training": "sagemaker-training", "psutil": "psutil"}
# These folders are compiled ahead, in the order in which they are needed. The others are imported
# too early to gain from it.
_NEEDED_LATER = (
    *("supervisor", "coordinator", "coordinator/*", "ranks", "diagnose", "metrics", "record"),
    *("probe", "probe/*", "restart/*"),
)
_MOST_COMPILERS = 4


def main() -> None:
    # Block signals until they have handlers, as `startup.hold_signals` does. The kernel drops a
    # signal to PID 1 that has none.
    if _IS_JOB or sys.argv[1:2] == ["torchrun"]:
        names = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
        signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in names])
    if sys.version_info < _OLDEST:
        _fail(
            f"trainlaunch needs Python 3.10 or later, and {sys.executable} is "
            f"{sys.version.split()[0]}. Choose a newer image."
        )
    missing = [package for module, package in _NEEDED.items() if _IS_JOB and not find_spec(module)]
    if missing:
        _fail_for_missing(missing)
    bundle = os.path.dirname(__file__)
    folder = _unpack(bundle)
    if _IS_JOB:
        _compile_ahead(folder)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != bundle)]
    import_module("trainlaunch")
    del sys.path[0]
    import_module("trainlaunch.cli").main()


def _fail(message: str) -> NoReturn:
    if _IS_JOB:
        with suppress(OSError), open(os.path.join(_BASE, "output", "failure"), "wb") as file:
            file.write(os.fsencode(message + "\n"))
    sys.exit("trainlaunch: error: " + message)


def _unpack(bundle: str) -> str:
    """Unpack the bundle, and return its folder.

    The folder is named for the bundle's content, so every host has the same path, and runs share
    it.
    """
    with open(bundle, "rb") as file:
        name = f"trainlaunch-{os.geteuid()}-{hashlib.sha256(file.read()).hexdigest()[:16]}"
    faults = {}
    # /var/tmp comes first, because some scripts empty /tmp, and a restart needs these files.
    parents = filter(None, ("/var/tmp", os.environ.get("TMPDIR"), "/tmp", "/dev/shm", _BASE))
    # Another user could take the predictable name in every place, so a random name is tried last.
    for own_name, parent in product((name, f"{name}-{os.urandom(8).hex()}"), parents):
        folder = os.path.abspath(os.path.join(parent, own_name))
        try:
            _claim(folder)
            _fill(folder, bundle)
            return folder
        except OSError as error:
            faults[parent] = f"{parent}: {error.strerror}"
        except zipfile.BadZipFile as error:
            _fail(f"{bundle} is damaged: {error}. Make it again with `trainlaunch bundle`.")
    _fail(
        f"There is no place to unpack {bundle} ({'; '.join(faults.values())}). Make /tmp writable, "
        "or set TMPDIR to a folder that is."
    )


def _claim(folder: str) -> None:
    """Make the folder, or raise OSError if another user could write to it."""
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o22:
        raise PermissionError(0, f"others can write {os.path.basename(folder)}")


def _fill(folder: str, bundle: str) -> None:
    """Write the files that are missing, each atomically.

    Another run may be doing the same, or a cleaner of /tmp may have removed some files.
    """
    part = os.path.join(folder, os.urandom(8).hex())
    with zipfile.ZipFile(bundle) as archive:
        for member in archive.infolist():
            path = os.path.join(folder, member.filename)
            if not os.path.isfile(path) or os.path.getsize(path) != member.file_size:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(part, "wb") as file:
                    file.write(archive.read(member))
                os.replace(part, path)


def _compile_ahead(folder: str) -> None:
    """Compile our modules on spare cores, in processes that nothing waits for.

    AWS's images turn off the writing of bytecode, so the supervisor and every rank would otherwise
    compile each module that they import.
    """
    workers = min(len(os.sched_getaffinity(0)) - 1, _MOST_COMPILERS)
    for worker in range(workers):
        with suppress(OSError):
            if os.fork() == 0:
                try:
                    os.closerange(0, 3)
                    _compile(folder, worker, workers)
                finally:
                    os._exit(0)


def _compile(folder: str, worker: int, workers: int) -> None:
    from compileall import compile_file
    from glob import glob

    os.chdir(os.path.join(folder, "trainlaunch"))
    files = [file for part in _NEEDED_LATER for file in sorted(glob(part + "/*.py"))]
    for file in files[worker::workers]:
        compile_file(os.path.abspath(file), quiet=2)


def _fail_for_missing(packages: "list[str]") -> NoReturn:
    _fail(
        f"{sys.executable} lacks {' and '.join(packages)}, which trainlaunch needs. Use one of "
        f"AWS's PyTorch images for SageMaker, or add to yours: pip install {' '.join(packages)}"
    )


if __name__ == "__main__":
    main()
