"""Lets the supervisor tell which files this process leaves unfinished, however it ends.

Killed: the kernel closes its descriptors in order. It holds a sentinel file at each end of their
range, and the supervisor sees which other files close in between.

Ending by itself: it leaves a note of the files that are still open, and of those that a `with`
block closed as the fatal exception passed through.

Every Python of the script loads this, so it imports only what a new one has loaded already.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# The folder for sentinels and notes. It is set only where hosts share checkpoints.
VARIABLE = "_trainlaunch_sentinels"
SENTINELS = "low", "high"
NOTE = "note"
_HIGHEST_DESCRIPTOR = 2**12

_folder = os.environ.get(VARIABLE, "")
_held: list[tuple[int, tuple[int, int] | None]] = []


def install() -> None:
    """Call it while no file is open, so that the low sentinel gets the lowest number."""
    if _folder:
        _hold_sentinels()
        os.register_at_fork(after_in_child=_hold_sentinels)
        atexit.register(_note_at_exit)


def note_failure(error: BaseException | None) -> None:
    """For an exception that ends this process. One that is uncaught needs no call."""
    paths, seen = [], set()
    try:
        while _folder and error is not None and id(error) not in seen:
            seen.add(id(error))
            # Unlike a failure to open, a failure to flush names no file.
            in_close = isinstance(error, OSError) and error.filename is None
            entry = error.__traceback__
            while entry:
                paths += _cut_short_in(entry.tb_frame, entry.tb_lineno, in_close)
                entry = entry.tb_next
            error = error.__cause__ or error.__context__
        _leave_note(paths)
    except Exception:
        pass


def _hold_sentinels() -> None:
    try:
        # After a fork: the parent's would not close while this process has them too.
        while _held:
            descriptor, identity = _held.pop()
            if _identity(descriptor) == identity:
                os.close(descriptor)
        stem = _new_stem()
        low, high = (_open_nameless(f"{stem}.{part}") for part in SENTINELS)
        numbers = reversed(range(min(os.sysconf("SC_OPEN_MAX"), _HIGHEST_DESCRIPTOR)))
        free = next(number for number in numbers if _identity(number) is None)
        os.dup2(high, free, inheritable=False)
        os.close(high)
        _held.extend((descriptor, _identity(descriptor)) for descriptor in (low, free))
    except (OSError, StopIteration):
        pass


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _new_stem() -> str:
    return os.path.join(_folder, os.urandom(8).hex())


def _open_nameless(path: str) -> int:
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY, 0o600)
    os.unlink(path)
    return descriptor


def _note_at_exit() -> None:
    """It runs after the script's threads and exit functions, which may yet finish their files."""
    note_failure(getattr(sys, "last_value", None))
    try:
        paths = []
        for link in os.scandir("/proc/self/fd"):
            # The link's own mode tells how the file was opened.
            if int(link.name) > 2 and link.stat(follow_symlinks=False).st_mode & 0o200:
                paths.append(os.readlink(link))
        _leave_note([path for path in paths if path.startswith("/") and os.path.isfile(path)])
    except OSError:
        pass


def _leave_note(paths: list[str]) -> None:
    """As links, since a short one takes no block, and a full disk is a likely cause of death."""
    for path in paths:
        os.symlink(os.path.realpath(path), f"{_new_stem()}.{NOTE}")


def _cut_short_in(frame: FrameType, line: int, in_close: bool) -> list[str]:
    """The files that the frame was writing at `line`: still open, or closed by a `with` block."""
    if frame.f_globals.get("__name__") == "torch.serialization" and frame.f_code.co_name == "save":
        found = [frame.f_locals.get("f")]
    else:
        files = {name: value for name, value in frame.f_locals.items() if _is_for_writing(value)}
        names = _entered(frame.f_code.co_filename, line, in_close) if files else []
        cut = [f for name, f in files.items() if name in names or not getattr(f, "closed", True)]
        found = [getattr(file, "name", None) or getattr(file, "filename", None) for file in cut]
    return [os.fsdecode(path) for path in found if isinstance(path, (str, bytes, os.PathLike))]


def _entered(source: str, line: int, in_close: bool) -> list[str]:
    """The variables of the `with` statements around a line."""
    import ast
    import linecache
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The script may have made them errors.
        tree = ast.parse("".join(linecache.getlines(source)))
    return [
        getattr(item.optional_vars or item.context_expr, "id", "")
        for node in ast.walk(tree)
        if isinstance(node, ast.With)
        # Where it failed to open a file, the variable may still hold an earlier, finished one.
        and (node if in_close else node.body[0]).lineno <= line <= (node.end_lineno or 0)
        for item in node.items
    ]


def _is_for_writing(value: object) -> bool:
    """Only of types that are known, as to ask any other object could run the script's code."""
    if type(value).__module__ not in ("_io", "gzip", "tarfile", "tempfile", "zipfile"):
        return False
    mode = getattr(value, "mode", None)
    # Before Python 3.13, gzip has 2 for writing.
    return mode == 2 or (isinstance(mode, str) and not set(mode).isdisjoint("wax+"))
