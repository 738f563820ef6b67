"""Text as editors save it, and as the kernel takes it."""

import json
import os
import re

from trainlaunch.errors import JobError


def decode_text(data: bytes, origin: object) -> str:
    """Read UTF-8, -16 or -32, with or without a byte-order mark. Lines end in ``\\n``."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise JobError(
            f"{origin}, line {line}: this is not valid {error.encoding.upper()} text. "
            "Save the file as UTF-8."
        ) from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise JobError(f"{origin}, line {line}: there is a NUL character. Remove it.")
    return text


def pasting_fault(line: str) -> str | None:
    """Explain what a line from a web page or a chat holds that its reader may not see."""
    if line.lstrip().startswith("```"):
        return "this is a Markdown fence. Remove it."
    if re.search("[\xa0\u2007\u202f]", re.sub(r'"[^"]*"', "", line)):
        return "there is a no-break space. Replace it with a plain one."
    return None


def for_os(text: str) -> str:
    """Make a file name or argument reach the kernel as UTF-8, also in an ASCII locale."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def os_fault(text: str) -> str | None:
    """Say what ``text`` holds that no argument, variable or file name can."""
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
