"""Lets the supervisor tell which files this process leaves unfinished, however it ends.

Killed: the kernel closes its descriptors in order, and then its mappings. It holds a sentinel file
at each end of that, and the supervisor sees which other files close in between.

Ending by itself: it leaves a note of the files that are still open, and of those that a `with`
block closed as the fatal exception passed through.
"""

import atexit
import os
import sys
from types import FrameType

# The folder for sentinels and notes. It is set only where hosts share checkpoints.
VARIABLE = "_TRAINLAUNCH_SENTINELS"
SENTINELS = LOW, HIGH, MAPPED = "low", "high", "mapped"
NOTE = "note"
_HIGH_DESCRIPTOR = 4000
_PROT_NONE, _MAP_PRIVATE, _MADV_DONTFORK = 0, 2, 10

_held: list[tuple[int, os.stat_result]] = []


def install() -> None:
    if os.environ.get(VARIABLE) and not _held:
        _hold_sentinels()
        os.register_at_fork(after_in_child=_hold_sentinels)
        atexit.register(_note_at_exit)


def note_failure(error: BaseException | None) -> None:
    """For an exception that ends this process, or its part in the job."""
    paths, seen = [], set()
    try:
        while _held and error and id(error) not in seen:
            seen.add(id(error))
            entry = error.__traceback__
            while entry:
                paths += _closed_by_with(entry.tb_frame, entry.tb_lineno)
                entry = entry.tb_next
            # One that was handled, and not raised from, may have been followed by a good save.
            error = error.__cause__ or (error.__context__ if _is_from_exit(error) else None)
        _leave_note(paths)
    except Exception:
        pass


def _hold_sentinels() -> None:
    try:
        import ctypes
        import fcntl

        # After a fork: the parent's would not close while this process has them too.
        while _held:
            descriptor, status = _held.pop()
            if os.path.exists(f"/proc/self/fd/{descriptor}") and os.path.samestat(
                os.fstat(descriptor), status
            ):
                os.close(descriptor)
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        stem = _new_stem()
        low, high, mapped = (_open_nameless(f"{stem}.{part}") for part in SENTINELS)
        size, offset = ctypes.c_size_t(1), ctypes.c_long(0)
        address = libc.mmap(None, size, _PROT_NONE, _MAP_PRIVATE, mapped, offset)
        libc.madvise(ctypes.c_void_p(address), size, _MADV_DONTFORK)
        os.close(mapped)
        floor = min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 8)
        raised = fcntl.fcntl(high, fcntl.F_DUPFD_CLOEXEC, floor)
        os.close(high)
        _held.extend((descriptor, os.fstat(descriptor)) for descriptor in (low, raised))
    except (OSError, ImportError, KeyError):
        pass


def _new_stem() -> str:
    return os.path.join(os.environ[VARIABLE], os.urandom(8).hex())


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
        _leave_note([path for path in paths if path.startswith("/")])
    except (OSError, KeyError):
        pass


def _leave_note(paths: list[str]) -> None:
    if paths:
        with open(f"{_new_stem()}.{NOTE}", "wb") as note:
            note.write(os.fsencode("\0".join(map(os.path.realpath, paths))))


def _is_from_exit(error: BaseException) -> bool:
    """Whether the closing of a file raised it, as when the disk is full."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_name != "__exit__":
        entry = entry.tb_next
    return bool(entry)


def _closed_by_with(frame: FrameType, line: int) -> list[str]:
    """The files that the `with` statements around `line` had opened for writing."""
    import ast
    import linecache

    if frame.f_globals.get("__name__") == "torch.serialization" and frame.f_code.co_name == "save":
        found = [frame.f_locals.get("f")]
    elif not (files := {n: v for n, v in frame.f_locals.items() if _is_for_writing(v)}):
        return []
    else:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        names = [
            getattr(item.optional_vars or item.context_expr, "id", "")
            for node in ast.walk(tree)
            if isinstance(node, ast.With) and node.lineno <= line <= (node.end_lineno or 0)
            for item in node.items
            # On the statement's own line, the name may still hold an earlier, finished file.
            if line > node.lineno or node.body[0].lineno == line
        ]
        inside = [files[name] for name in names if name in files]
        found = [getattr(file, "filename", None) or getattr(file, "name", None) for file in inside]
    return [os.fsdecode(path) for path in found if isinstance(path, str | bytes | os.PathLike)]


def _is_for_writing(value: object) -> bool:
    """Only of types that are known, as to ask any other object could run the script's code."""
    if type(value).__module__ not in ("_io", "gzip", "tarfile", "tempfile", "zipfile"):
        return False
    mode = getattr(value, "mode", None)
    # Before Python 3.13, gzip has 2 for writing.
    return mode == 2 or (isinstance(mode, str) and not set(mode).isdisjoint("wax+"))
