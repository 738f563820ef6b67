"""YAML with JSON's types. PyYAML's own would read 1e-3 as text, 010 as 8 and ``no`` as false."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainlaunch.errors import JobError
from trainlaunch.job.documents import MAX_DEPTH, SIZE_LIMIT, Budget
from trainlaunch.job.text import pasting_fault

MAX_EXPANDED = 16 * 2**20  # Aliases can make a small file stand for a vast one.

_UNQUOTED = "!unquoted"
_STANDARD = "tag:yaml.org,2002:"
_TYPED = {_UNQUOTED, *(_STANDARD + name for name in ("null", "bool", "int", "float"))}
_KNOWN = {*_TYPED, *(_STANDARD + name for name in ("str", "seq", "map"))}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_OF_FLOATS = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,600})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,600})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class _Loader(yaml.BaseLoader):
    pass


_Loader.add_implicit_resolver(_UNQUOTED, re.compile(""), None)


def parse_yaml(text: str, path: Path) -> Any:
    try:
        _measure(text, path)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The parser often notices only on the line after the fault.
        for number, near in list(enumerate(text.split("\n"), 1))[max(line - 2, 0) : line]:
            if fault := pasting_fault(near):
                raise JobError(f"{path}, line {number}: {fault}") from None
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise JobError(
            f"{path}, line {line}: this is not valid YAML ({problem}). Indent with spaces, "
            "and put text that holds punctuation in single quotes."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise JobError(
            f"{path}, line {line}: YAML forbids the character {text[error.position]!a}. Remove it."
        ) from None
    except (ValueError, OverflowError):
        raise JobError(f"{path} has a \\U escape that is no character. Correct it.") from None
    if root is None:
        raise JobError(f"{path} is empty but for comments. Write {{}} in it to set nothing.")
    return _Builder(path).build(root, 0)


def _measure(text: str, path: Path) -> None:
    """libyaml is 30 times as fast, but rejects some files that PyYAML reads. So it only counts."""
    for loader in (getattr(yaml, "CBaseLoader", _Loader), _Loader):
        budget, depth = Budget(path), 0
        with suppress(yaml.YAMLError):
            for event in yaml.parse(text, loader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if isinstance(event, yaml.NodeEvent):
                    budget.spend(1, len(getattr(event, "value", "")), depth)
            return


class _Builder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._room = MAX_EXPANDED

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._spend(node)
        if depth > MAX_DEPTH:
            raise RecursionError
        if node.tag not in _KNOWN:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return _scalar(node.value) if node.tag in _TYPED else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            self._spend(key)
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be text. Put it in quotes.")
            if key.tag == _UNQUOTED and (fault := pasting_fault(key.value)):
                raise self._error(key, fault)  # Indented so, a key would silently change parents.
            if key.value in own:
                raise self._error(key, f"the key {key.value!r} appears twice. Keep one.")
            value = self.build(child, depth + 1)
            if (key.tag, key.value) != (_UNQUOTED, "<<"):
                own[key.value] = value
                continue
            for base in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._error(key, "<< merges mappings. Give it one, or a list of them.")
                inherited.update(base)
        return inherited | own

    def _spend(self, node: yaml.Node) -> None:
        self._room -= 32 + len(node.value)
        if self._room < 0:
            raise self._error(node, f"aliases expand the file past {SIZE_LIMIT}. Use fewer.")

    def _error(self, node: yaml.Node, message: str) -> JobError:
        return JobError(f"{self._path}, line {node.start_mark.line + 1}: {message}")


def _scalar(text: str) -> object:
    word = text.lower()
    if word in _WORDS:
        return _WORDS[word]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS_OF_FLOATS.get(word, text)
