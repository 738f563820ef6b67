"""Converts dataclasses to JSON's types and back, for records and messages alike.

Loading checks every type, because the data comes from a file or from another process.
"""

import math
import types
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
_PLAIN = {type(None), str, int, float, bool}


def dump(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, tuple | list):
        return list(value if _PLAIN.issuperset(map(type, value)) else map(dump, value))
    if isinstance(value, Mapping):
        return {key: dump(item) for key, item in value.items()}
    kind: type = type(value)
    return {name: dump(getattr(value, name)) for name in _fields(kind)}


def load(kind: type[T], data: object) -> T:
    """Build `kind` from what `dump` gave, or raise ValueError. Unknown keys are left out."""
    loaded: T = _load(kind, data)
    return loaded


def _load(kind: Any, data: object) -> Any:
    if type(data) is kind and not (isinstance(data, float) and not math.isfinite(data)):
        return data
    origin, arguments = _shape(kind)
    if origin is types.UnionType:  # Only `X | None` is in use.
        return None if data is None else _load(arguments[0], data)
    if origin is tuple and isinstance(data, list | tuple):
        # A large job's records hold millions of numbers, which are checked all at once.
        item = arguments[0]
        if {item}.issuperset(map(type, data)) and (item is not float or math.isfinite(sum(data))):
            return tuple(data)
        return tuple(_load(item, it) for it in data)
    if origin is dict and isinstance(data, dict):
        return {_load(str, key): _load(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        known = _fields(kind).items()
        try:
            return kind(**{name: _load(of, data[name]) for name, of in known if name in data})
        except TypeError as missing:
            raise ValueError(str(missing)) from None
    if origin is None and issubclass(kind, Enum):
        return kind(data)
    if kind is float and type(data) is int and abs(data) < 2**63:
        return float(data)
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, not {type(data).__name__}")


@cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@cache
def _fields(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}
