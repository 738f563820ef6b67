"""YAML with JSON's types. ``safe_load`` would read 1e-3 as text, 010 as 8 and ``no`` as false."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from trainlaunch.errors import JobError
from trainlaunch.job.documents import MAX_VALUES, SIZE_LIMIT, Budget

_UNQUOTED = "!unquoted"
_STANDARD = "tag:yaml.org,2002:"
_TYPED = {_UNQUOTED, *(_STANDARD + name for name in ("null", "bool", "int", "float"))}
_KNOWN = {*_TYPED, *(_STANDARD + name for name in ("str", "seq", "map"))}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_OF_FLOATS = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,600})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,600})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def parse_yaml(text: str, path: Path) -> Any:
    try:
        return _Loader(text, path).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # Not str(error), which quotes the file: that may hold secrets.
        problem = ", ".join(filter(None, (error.context, error.problem)))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"{error.reason}: {text[error.position]!a}"
    except (ValueError, OverflowError):
        raise JobError(f"{path} has a \\U escape that is no character. Correct it.") from None
    raise JobError(f"{path}, line {line}: this is not valid YAML ({problem}). Correct it.")


class _Loader(yaml.BaseLoader):
    """PyYAML's loader without types, to which this adds JSON's, ``<<`` merges and the limits."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path
        self._budget = Budget(path)
        self._merged = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Count while parsing: PyYAML would need a minute to reach the end of the largest file.
        self._budget.spend(1, len(getattr(self.peek_event(), "value", "")))  # type: ignore[no-untyped-call]
        return super().compose_node(parent, index)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag not in _KNOWN:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value.")
        return super().construct_object(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        text, word = node.value, node.value.lower()
        if node.tag not in _TYPED:
            return text
        if _FLOAT.fullmatch(text):
            return int(text) if _INTEGER.fullmatch(text) else float(text)
        return _WORDS.get(word, _WORDS_OF_FLOATS.get(word, text))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be text. Put it in quotes.")
            # Valid YAML, but a key that is indented with these silently changes parents.
            if key.tag == _UNQUOTED and re.match('[^"]*[\xa0\u2007\u202f]', key.value):
                raise self._error(key, "there is a no-break space. Replace it with a plain one.")
            if key.value in own:
                raise self._error(key, f"the key {key.value!r} appears twice. Keep one.")
            value = self.construct_object(child)
            if (key.tag, key.value) != (_UNQUOTED, "<<"):
                own[key.value] = value
                continue
            for base in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._error(key, "<< merges mappings. Give it one, or a list of them.")
                # An alias shares its value, but a merge copies. Keys may override, hence the slack.
                self._merged += 1 + len(base)
                if self._merged > 8 * MAX_VALUES:
                    raise self._error(key, f"merges expand the file past {SIZE_LIMIT}. Use fewer.")
                inherited.update(base)
        return inherited | own

    def _error(self, node: yaml.Node, message: str) -> JobError:
        return JobError(f"{self._path}, line {node.start_mark.line + 1}: {message}")


_Loader.add_implicit_resolver(_UNQUOTED, re.compile(""), None)
