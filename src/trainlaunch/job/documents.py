"""Config and hyperparameter files, as people and platforms save them."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job.arguments import REMEDY
from trainlaunch.job.text import decode_text, os_fault, pasting_fault, readable_size

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 100
# No job can start with more: all must fit in one variable of 128 KiB, at two bytes or more each.
MAX_VALUES = 2**16
MAX_TEXT = 2**20  # Eight times what fits there, as JSON inside a string is longer than its value.
MAX_DIGITS = 4300  # Python's own default: reading more takes quadratic time.

SIZE_LIMIT = f"the limit of {MAX_VALUES:,} names and values, or {MAX_TEXT:,} characters in them"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it."
_STRING_OR_MARK = re.compile(r'("(?:[^"\\]|\\.)*")\s*(:)?|[{}]')


class _DuplicateKey(Exception):
    pass


class Budget:
    """Refuses a document as soon as it passes a limit, as every later step pays for each value."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        self._values = self._text = 0

    def spend(self, values: int = 0, text: int = 0, depth: int = 0) -> None:
        self._values += values
        self._text += text
        if depth > MAX_DEPTH:
            raise JobError(f"{self._origin} {_TOO_DEEP}")
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            raise JobError(f"{self._origin} holds more than {SIZE_LIMIT}. {REMEDY}")


def read_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if not text.strip():
        raise JobError(f"{path} is empty. Write {{}} in it if there is nothing to set.")
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            from trainlaunch.job.yaml_documents import parse_yaml

            document = parse_yaml(text, path)
        else:
            document = _parse_json(text, path)
    except RecursionError:
        raise JobError(f"{path} {_TOO_DEEP}") from None
    if not isinstance(document, dict):
        found = "a list" if isinstance(document, list) else "a single value"
        raise JobError(
            f'{path} holds {found}, not names with values. Write it like {{"epochs": 3}}.'
        )
    _check_size(document, path)
    return document


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise JobError(f"{path} does not exist. Create it, or correct the path.") from None
    except OSError as error:
        raise JobError(
            f"Cannot read {path}: {error.strerror}. It must be a readable file."
        ) from None
    if len(data) > MAX_BYTES:
        raise JobError(f"{path} is larger than the limit of {readable_size(MAX_BYTES)}. {REMEDY}")
    return decode_text(data, path)


def decode_value(name: str, value: object) -> Any:
    """The SDK sends JSON inside each string; pipelines and API callers send plain text."""
    try:
        if isinstance(value, str):
            value = json.loads(value, parse_int=_parse_int)
    except ValueError:
        pass
    except RecursionError:
        raise JobError(f"The hyperparameter {name!r} {_TOO_DEEP}") from None
    _check_size(value, f"The hyperparameter {name!r}")
    for text in (name, value):
        if isinstance(text, str) and (fault := os_fault(text)):
            raise JobError(
                f"The hyperparameter {name!r} holds {fault}, which cannot be passed to a program. "
                "Remove it, or encode the value as base64."
            )
    return value


def _parse_json(text: str, path: Path) -> Any:
    # Each comma follows a value or is text, so the widest files need not be parsed.
    Budget(path).spend(values=text.count(",") - MAX_TEXT)
    try:
        return json.loads(text, object_pairs_hook=_unique_keys, parse_int=_parse_int)
    except json.JSONDecodeError as error:
        raise JobError(f"{path}, {_explain(error)}") from None
    except _DuplicateKey:
        raise JobError(f"{path}, {_find_duplicate(text)} appears twice. Keep one.") from None
    except ValueError:
        digits = re.search(rf"(?<!\d)\d{{{MAX_DIGITS}}}", text)
        raise JobError(
            f"{path}, line {_line(text, digits.start() if digits else 0)}: a number has more "
            f"than {MAX_DIGITS} digits. Put it in quotes."
        ) from None


def _parse_int(digits: str) -> int:
    if len(digits.lstrip("-")) > MAX_DIGITS:
        raise ValueError
    return int(digits)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise _DuplicateKey
    return mapping


def _find_duplicate(text: str) -> str:
    """The parser's hook gets no positions, so look again."""
    open_objects: list[set[str]] = []
    for token in _STRING_OR_MARK.finditer(text):
        if token[0] == "{":
            open_objects.append(set())
        elif token[0] == "}":
            open_objects.pop()
        elif token[2]:
            key = json.loads(token[1])
            if key in open_objects[-1]:
                return f"line {_line(text, token.start())}: the key {key!r}"
            open_objects[-1].add(key)
    return "a key"


def _explain(error: json.JSONDecodeError) -> str:
    """Never quotes the file, which may hold secrets."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    place = f"line {error.lineno}, column {error.colno}"
    if before.endswith(",") and after.startswith(("}", "]")):
        return f"line {_line(before, len(before))}: there is a trailing comma. Remove it."
    if "trailing comma" in error.msg:  # Python 3.13 says so itself.
        return f"line {error.lineno}: there is a trailing comma. Remove it."
    if fault := pasting_fault(after[:3] if after.startswith("`") else after[:1]):
        return f"{place}: {fault}"
    if not after.strip():
        return f"{place}: the JSON stops before it is complete. Was the file cut short?"
    if after.startswith(("//", "/*", "#")):
        return f"{place}: JSON has no comments. Remove this one."
    if after.startswith(("'", "\u2018", "\u201c", "\u201d", "\u201e")):
        return f'{place}: JSON needs straight double quotes ("). Replace these.'
    if after.startswith(("True", "False", "None")):
        return f"{place}: this is Python's spelling. Write true, false or null."
    if "escape" in error.msg:
        return f"{place}: a backslash starts an escape in JSON. Write it twice, or use /."
    return f"{place}: this is not valid JSON ({error.msg.removesuffix(' at')}). Correct it."


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _check_size(value: object, origin: object) -> None:
    budget, level = Budget(origin), [value]
    for depth in itertools.count(1):
        nested = [item for item in level if isinstance(item, dict | list)]
        budget.spend(text=sum(len(item) for item in level if isinstance(item, str)))
        if not nested:
            return
        budget.spend(values=sum(map(len, nested)), depth=depth)
        level = [child for item in nested for child in item]
        named = [child for item in nested if isinstance(item, dict) for child in item.values()]
        budget.spend(values=len(named))
        level += named
