"""Reads config and hyperparameter files, in JSON or YAML, and decodes hyperparameters' values.

An error names the file and the line, and never quotes a value, which may be a secret.
"""

import io
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job.arguments import REMEDY
from trainlaunch.job.text import os_fault, readable_size

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 100
# No job can start with more values. All must fit in one variable of 128 KiB, and each takes at
# least two bytes.
MAX_VALUES = 2**16
# This is eight times what fits in that variable, since JSON inside a string is longer than its
# value.
MAX_TEXT = 2**20

_TOO_LARGE = (
    f"holds more than the limit of {MAX_VALUES:,} names and values, or {MAX_TEXT:,} characters in "
    f"them. {REMEDY}"
)
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it."

# Every YAML scalar that has neither quotes nor a tag is given this tag.
_UNQUOTED = "!unquoted"
_STANDARD = "tag:yaml.org,2002:"
_TYPED_TAGS = {_UNQUOTED, *(_STANDARD + name for name in ("null", "bool", "int", "float"))}
_KNOWN_TAGS = {*_TYPED_TAGS, *(_STANDARD + name for name in ("str", "seq", "map"))}
_KEYWORDS = {
    "": None,
    "~": None,
    "null": None,
    "true": True,
    "false": False,
    ".inf": math.inf,
    "+.inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,600})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,600})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def read_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one object: as YAML if its name says so, and otherwise as JSON."""
    text = read_text(path)
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            document = _parse_yaml(text, path)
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
    """Decode a value if it is JSON. The SDK sends JSON, but pipelines and the API send text."""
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
            # json would silently keep the last value. It tells hooks no position, so we search the
            # text for the line.
            if key in mapping:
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


def _parse_yaml(text: str, path: Path) -> Any:
    """Read YAML with JSON's types. `safe_load` reads 1e-3 as text, 010 as 8 and `no` as false."""
    import yaml  # Only YAML files need it, and an image may lack it.

    budget = _Budget(path)

    class CountingLoader(yaml.BaseLoader):
        """Counts as it parses, since PyYAML needs a minute to reach the end of the largest file."""

        def compose_node(self, parent: Any, index: Any) -> Any:
            event = self.peek_event()  # type: ignore[no-untyped-call]
            budget.spend(values=1, text=len(getattr(event, "value", "")))
            return super().compose_node(parent, index)

    CountingLoader.add_implicit_resolver(_UNQUOTED, re.compile(""), None)
    try:
        root = yaml.compose(text, CountingLoader)
        return root and _YamlValues(path).of(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # str(error) would quote the file, which may hold secrets.
        problem = ", ".join(filter(None, (error.context, error.problem)))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"{error.reason}: {text[error.position]!a}"
    except (ValueError, OverflowError):
        raise JobError(f"{path} has a \\U escape that is no character. Correct it.") from None
    raise JobError(f"{path}, line {line}: this is not valid YAML ({problem}). Correct it.")


class _YamlValues:
    """Turns PyYAML's nodes into values. An alias or a merge counts as all that it stands for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._budget = _Budget(path)

    def of(self, node: Any, parents: tuple[Any, ...] = ()) -> Any:
        if node.tag not in _KNOWN_TAGS:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value.")
        if node in parents:
            raise self._error(node, "this value is recursive. Take out its alias of itself.")
        self._budget.spend(values=1)
        if node.id == "mapping":
            return self._mapping(node.value, (*parents, node))
        if node.id == "sequence":
            return [self.of(child, (*parents, node)) for child in node.value]
        text = node.value
        self._budget.spend(text=len(text))
        if node.tag not in _TYPED_TAGS:
            return text
        if _FLOAT.fullmatch(text):
            return int(text) if _INTEGER.fullmatch(text) else float(text)
        return _KEYWORDS.get(text.lower(), text)

    def _mapping(self, pairs: list[tuple[Any, Any]], parents: tuple[Any, ...]) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in pairs:
            if key.id != "scalar":
                raise self._error(key, "a key must be text. Put it in quotes.")
            # A key that is indented with no-break spaces is valid YAML, but has the wrong parent.
            if key.tag == _UNQUOTED and re.match('[^"]*[\xa0\u2007\u202f]', key.value):
                raise self._error(key, "there is a no-break space. Replace it with a plain one.")
            if key.value in own:
                raise self._error(key, f"the key {key.value!r} appears twice. Keep one.")
            self._budget.spend(values=1, text=len(key.value))
            value = self.of(child, parents)
            if (key.tag, key.value) != (_UNQUOTED, "<<"):
                own[key.value] = value
                continue
            for base in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._error(key, "<< merges mappings. Give it one, or a list of them.")
                inherited.update(base)
        return inherited | own

    def _error(self, node: Any, message: str) -> JobError:
        return JobError(f"{self._path}, line {node.start_mark.line + 1}: {message}")


def _check_size(value: object, origin: object) -> None:
    """Refuse a value that passes a limit. This walks one level at a time, without recursion."""
    budget, level = _Budget(origin), [value]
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


class _Budget:
    """Counts a document's values, and refuses the document as soon as it passes a limit."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        self._values = self._text = 0

    def spend(self, values: int = 0, text: int = 0, depth: int = 0) -> None:
        self._values += values
        self._text += text
        if depth > MAX_DEPTH:
            raise JobError(f"{self._origin} {_TOO_DEEP}")
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            raise JobError(f"{self._origin} {_TOO_LARGE}")
