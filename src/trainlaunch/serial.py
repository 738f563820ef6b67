"""Dataclasses to and from JSON. Reading checks every type, as the data comes from elsewhere."""

import math
import types
from dataclasses import is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_hints = cache(get_type_hints)


def load(kind: type[T], data: object) -> T:
    """Build `kind` from what `dataclasses.asdict` gave. Unknown keys are left out."""
    loaded: T = _load(kind, data)
    return loaded


def _load(kind: Any, data: object) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:  # Only `X | None` is in use.
        return None if data is None else _load(arguments[0], data)
    if origin is tuple and isinstance(data, list | tuple):
        return tuple(_load(arguments[0], item) for item in data)
    if origin is dict and isinstance(data, dict):
        return {_load(str, key): _load(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        try:
            return kind(**{key: _load(hints[key], data[key]) for key in data if key in hints})
        except TypeError as missing:
            raise ValueError(str(missing)) from None
    if kind is float and type(data) is int and abs(data) < 2**63:
        return float(data)
    if type(data) is kind and not (isinstance(data, float) and not math.isfinite(data)):
        return data
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, not {type(data).__name__}")
