"""Converts text for the kernel, and sizes for people."""

import os


def for_os(text: str) -> str:
    """Make a file name or argument reach the kernel as UTF-8, also in an ASCII locale."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def os_fault(text: str) -> str | None:
    """Name what `text` holds that no argument, variable or file name can hold, if anything."""
    if "\0" in text:
        return "a NUL character"
    try:
        for_os(text)
    except UnicodeEncodeError as error:
        return f"half of a surrogate pair ({text[error.start]!a})"
    return None


def readable_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} GiB"
