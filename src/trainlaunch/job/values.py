"""Parsers for values that arrive as text or as JSON. Each raises ValueError with what it wants."""

import json
import re
import shlex
from collections.abc import Callable

_TRUE = {"true", "yes", "on", "1"}
_FALSE = {"false", "no", "off", "0"}
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
_LONGEST = 365 * 24 * 3600.0  # Longer than any job, and short enough for every timer.


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE | _FALSE:
        raise ValueError("true or false")
    return word in _TRUE


def duration(value: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError("a time such as 90, 90s, 5m or 1.5h")
    return min(float(match[1]) * _SECONDS[match[2]], _LONGEST)


def positive_duration(value: object) -> float:
    if seconds := duration(value):
        return seconds
    raise ValueError("a time above zero")


def whole_number(minimum: int, maximum: int = 2**31) -> Callable[[object], int]:
    def parse(value: object) -> int:
        # "2.0" is how a tuner or spreadsheet spells 2; "1.000" may mean a thousand.
        match = re.fullmatch(r"\+?(\d{1,10})(?:\.0)?", str(value).strip())
        if not match or not minimum <= int(match[1]) <= maximum:
            upper = f"to {maximum}" if maximum < 2**31 else "up"
            raise ValueError(f"a whole number from {minimum} {upper}")
        return int(match[1])

    return parse


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return word

    return parse


def cache_place(value: object) -> str:
    place = str(value).strip()
    if re.fullmatch(r"s3://[\w.-]+(/.*)?", place):
        return place.rstrip("/")
    if place.lower() not in ("auto", "checkpoints", "none"):
        raise ValueError("auto, checkpoints, none, or a prefix such as s3://bucket/cache")
    return place.lower()


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value.strip()


def module_names(value: object) -> tuple[str, ...]:
    """Read a list as JSON or Python spells it, or names between commas or spaces."""
    names = re.findall(r"""[^\s,'"()\[\]]+""", str(value))
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("modules as Python imports them, such as lightning,sklearn.metrics")
    return tuple(dict.fromkeys(names))


def arguments(value: object) -> tuple[str, ...]:
    """Read a JSON list, or split text as a shell would, with nothing expanded."""
    try:
        if isinstance(value, str):
            if not value.lstrip().startswith("["):
                return tuple(shlex.split(value))
            value = json.loads(value)
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError
    except (ValueError, RecursionError):
        raise ValueError('a JSON list such as ["--tag", "a b"], or shell-quoted text') from None
    return tuple(item if isinstance(item, str) else json.dumps(item) for item in items)
