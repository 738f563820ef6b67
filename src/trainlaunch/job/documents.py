"""Config and hyperparameter files, as people and platforms save them."""

import io
import itertools
import json
import re
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job.arguments import REMEDY
from trainlaunch.job.text import os_fault, readable_size

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 100
# No job can start with more: all must fit in one variable of 128 KiB, at two bytes or more each.
MAX_VALUES = 2**16
MAX_TEXT = 2**20  # Eight times what fits there, as JSON inside a string is longer than its value.

SIZE_LIMIT = f"the limit of {MAX_VALUES:,} names and values, or {MAX_TEXT:,} characters in them"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it."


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
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            from trainlaunch.job.yaml_documents import parse_yaml

            document = parse_yaml(text, path)
        else:
            document = _parse_json(text, path) if text.strip() else None
    except RecursionError:
        raise JobError(f"{path} {_TOO_DEEP}") from None
    if document is None:
        raise JobError(f"{path} is empty. Write {{}} in it if there is nothing to set.")
    if not isinstance(document, dict):
        found = "a list" if isinstance(document, list) else "a single value"
        raise JobError(
            f'{path} holds {found}, not names with values. Write it like {{"epochs": 3}}.'
        )
    _check_size(document, path)
    return document


def read_text(path: Path) -> str:
    """Read UTF-8, -16 or -32, with or without byte-order marks. Lines end in ``\\n``."""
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
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise JobError(
            f"{path}, line {line}: this is not valid {error.encoding.upper()} text. "
            "Save the file as UTF-8."
        ) from None
    return text.lstrip("\ufeff")


def decode_value(name: str, value: object) -> Any:
    """The SDK sends JSON inside each string; pipelines and API callers send plain text."""
    try:
        if isinstance(value, str):
            value = json.loads(value)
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
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = {}
        for key, value in pairs:
            if key in mapping:  # json would keep the last in silence. It gives hooks no position.
                found = [*re.finditer(rf'"{re.escape(key)}"\s*:', text)]
                line = text.count("\n", 0, found[1].start()) + 1 if len(found) == 2 else None
                place = f"{path}, line {line}" if line else path
                raise JobError(f"{place}: the key {key!r} appears twice. Keep one.")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise JobError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON "
            f"({error.msg.removesuffix(' at')}). Correct it."
        ) from None
    except ValueError:
        raise JobError(f"{path} has a number with too many digits. Put it in quotes.") from None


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
