"""Finds the variables that hold a device's memory, in a rank that a failed allocation has ended.

None of the script's code may run here. So objects are read through the built-in types' own methods
and descriptors, and never through `getattr`, `isinstance`, hashing or comparison.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from .isolation import contained, is_installed, now

_PATIENCE = 2.0
# Containers take turns of this many items, so that a huge data set cannot use up all the time.
_TURN = 500
_MOST_HOLDERS, _LONGEST_NAME = 20, 60
_ITEM = "[...]"
_CONTAINERS = (list, tuple, set, frozenset, deque)
_BUFFERS = (bytes, bytearray)
_NOT_FOLLOWED = (ModuleType, FrameType, CodeType, str, int, float, type(None), *_BUFFERS)
# Whatever a module or an optimizer keeps in these attributes is part of the model.
_OF_THE_MODEL = ("_parameters", "_buffers", "state", "param_groups")

_bases = vars(type)["__mro__"].__get__
_members = vars(type)["__dict__"].__get__


class _Path(NamedTuple):
    """How an object was reached: from a variable of `function`, through attributes and items."""

    file: str
    function: str
    name: str = ""
    is_model: bool = False
    # The object is part of an autograd graph that the variable keeps alive.
    in_graph: bool = False
    # That variable is a sum of this many numbers, each with a graph of its own.
    terms: int = 0

    @property
    def claim(self) -> int:
        """A stronger claim takes a storage over, as a list's does from the loop's own variable."""
        is_collected = _ITEM in self.name and not (self.in_graph or is_installed(self.file))
        return 2 if self.is_model else int(is_collected)

    def then(self, part: str) -> _Path:
        if self.in_graph or len(self.name) > _LONGEST_NAME:
            return self
        return self._replace(name=(self.name + part).lstrip("."))


_Found = Iterator[tuple[Any, _Path]]


def account(frames: Iterable[FrameType], device: str) -> dict[str, object]:
    """Give the fields of a `diagnose.tracebacks.Holdings`. `device` is like "cpu" or "cuda:1"."""
    torch = sys.modules["torch"]
    search = _Search(torch, device)
    # Tensor subclasses and modes could otherwise run the script's code.
    with torch._C.DisableTorchFunction():
        is_complete = search.run(_variables(frames))
    return {**search.totals(), "is_complete": is_complete}


def _variables(frames: Iterable[FrameType]) -> Iterator[_Found]:
    """The script's variables come first, so that an object goes by the name that it has there."""
    scopes: list[tuple[str, str, Any]] = [
        (frame.f_code.co_filename, frame.f_code.co_name, frame.f_locals) for frame in frames
    ]
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if type(file) is str and not is_installed(file):
            scopes.append((file, "<module>", vars(module)))
    for file, function, scope in sorted(scopes, key=lambda scope: is_installed(scope[0])):
        # Only the body of a class can have a mapping of the script's own.
        if type(scope).__module__ == "builtins":
            yield _named(scope.items(), _Path(file, function))


def _named(members: Iterable[tuple[Any, Any]], path: _Path) -> _Found:
    for name, value in list(members):
        if type(name) is str and not (name.startswith("__") and name.endswith("__")):
            yield value, path.then(_ITEM if name.isdecimal() else f".{name}")


def _terms_of(node: Any) -> int:
    """`total += loss` leaves a chain of additions in the graph, with one link for each loss."""
    terms = 0
    while type(node).__name__ == "AddBackward0":
        node, terms = node.next_functions[0][0], terms + 1
    return terms


class _Search:
    """A breadth-first search, in which each storage counts for the first path that reaches it."""

    def __init__(self, torch: Any, device: str) -> None:
        self._torch, self._device = torch, device
        self._tensor = torch.Tensor.__base__
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
        self._queue: deque[_Found] = deque()
        # The objects are kept, so that no id is used again.
        self._seen: dict[tuple[int, int], object] = {}
        self._storages: dict[int, tuple[int, _Path]] = {}
        self._descriptors: dict[int, list[tuple[str, Any]]] = {}

    def run(self, roots: Iterable[_Found]) -> bool:
        """Say whether the search came to its end in time."""
        self._queue.extend(roots)
        deadline = now() + _PATIENCE
        while self._queue and now() < deadline:
            found, turn = self._queue.popleft(), []
            with contained:  # Another thread may have changed the container.
                turn = list(islice(found, _TURN))
            if len(turn) == _TURN:
                self._queue.append(found)
            for value, path in turn:
                with contained:
                    self._visit(value, path)
        return not self._queue

    def totals(self) -> dict[str, object]:
        model: list[int] = []
        holders: dict[tuple[str, str, str], dict[str, Any]] = {}
        for size, path in self._storages.values():
            if path.is_model:
                model.append(size)
                continue
            name = path.name
            while name.endswith(_ITEM):
                name = name.removesuffix(_ITEM)
            empty = {"name": name, "file": path.file, "function": path.function}
            holder = holders.setdefault(
                (name, path.file, path.function), {**empty, "size": 0, "count": 0, "in_graph": 0}
            )
            holder["size"] += size
            holder["count"] += not path.in_graph
            holder["in_graph"] += size * path.in_graph
            holder["terms"] = path.terms or holder.get("terms", 0)
        largest = sorted(holders.values(), key=lambda holder: -holder["size"])
        return {
            "model": sum(model),
            "weight_sizes": sorted(set(model))[-_MOST_HOLDERS:],
            "variables": sum(holder["size"] for holder in largest),
            "holders": largest[:_MOST_HOLDERS],
        }

    def _visit(self, value: Any, path: _Path) -> None:
        kind, torch = type(value), self._torch
        if issubclass(kind, _BUFFERS) and self._device == "cpu":
            self._note(id(value), memoryview(value).nbytes, path)
        if issubclass(kind, _NOT_FOLLOWED) or (key := (id(value), path.claim)) in self._seen:
            return
        self._seen[key] = value
        if issubclass(kind, torch.nn.Parameter):
            path = path._replace(is_model=True)
        # A wrapper such as DTensor has its storage in an attribute, and raises below.
        self._queue.append(self._contents(value, path))
        if issubclass(kind, self._tensor):
            storage = self._tensor.untyped_storage(value)
            if f"{storage.device}:".startswith(f"{self._device}:"):
                self._note(storage.data_ptr(), storage.nbytes(), path)
        elif issubclass(kind, self._array) and self._device == "cpu":
            array = self._array.view(value, self._array)
            if vars(self._array)["base"].__get__(value) is None:
                self._note(array.ctypes.data, array.nbytes, path)

    def _note(self, address: int, size: int, path: _Path) -> None:
        known = self._storages.get(address)
        if address and size and (not known or path.claim > known[1].claim):
            self._storages[address] = size, path

    def _contents(self, value: Any, path: _Path) -> _Found:
        kind, torch = type(value), self._torch
        is_torchs = issubclass(kind, (torch.nn.Module, torch.optim.Optimizer))
        for name, member in self._attributes(value):
            if is_torchs and name in _OF_THE_MODEL:
                yield member, path._replace(is_model=True)
            elif is_torchs and name == "_modules":
                yield from _named(dict.items(member), path)
            else:
                yield from _named([(name, member)], path)
        if issubclass(kind, self._tensor):
            if node := self._tensor.grad_fn.__get__(value):
                terms = _terms_of(node) if self._tensor.numel(value) == 1 else 0
                path = path._replace(in_graph=True, is_model=False, terms=path.terms or terms)
                self._queue.append(self._graph(node, path))
            else:
                yield self._tensor.grad.__get__(value), path
        elif issubclass(kind, self._array):
            yield vars(self._array)["base"].__get__(value), path
        elif issubclass(kind, dict):
            yield from zip(dict.values(value), repeat(path.then(_ITEM)))
        elif base := next((it for it in _CONTAINERS if issubclass(kind, it)), None):
            yield from zip(base.__iter__(value), repeat(path.then(_ITEM)))
        elif kind is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or ())  # noqa: B905
            code = value.__code__
            yield from _named(cells, _Path(code.co_filename, code.co_name))
        elif not issubclass(kind, type):
            # This finds what native objects hold, such as a cell, a method or an `lru_cache`.
            inner = (it for it in gc.get_referents(value) if not issubclass(type(it), type))
            yield from zip(inner, repeat(path))

    def _graph(self, last: Any, path: _Path) -> _Found:
        """Give the tensors that are saved for a backward pass, without unpacking any."""
        nodes = [last]
        while nodes:
            node = nodes.pop()
            if (id(node), 0) in self._seen:
                continue
            self._seen[id(node), 0] = node
            nodes += [earlier for earlier, _ in node.next_functions if earlier]
            found = [node.variable] if type(node).__name__ == "AccumulateGrad" else [None]
            for name in dir(type(node)):
                if name.startswith("_raw_saved_"):
                    with contained:  # The backward pass has freed them, or torch is too old.
                        saved = getattr(node, name)
                        found += [it.data for it in (saved if type(saved) is tuple else [saved])]
            yield from zip(found, repeat(path))

    def _attributes(self, value: object) -> list[tuple[Any, Any]]:
        kind = type(value)
        if (descriptors := self._descriptors.get(id(kind))) is None:
            descriptors = self._descriptors[id(kind)] = [
                (name, member)
                for base in _bases(kind)
                for name, member in _members(base).items()
                if type(member) is MemberDescriptorType
                or (type(member) is GetSetDescriptorType and name == "__dict__")
            ]
        attributes: list[tuple[Any, Any]] = []
        for name, descriptor in descriptors:
            with contained:  # A slot may be empty.
                member = descriptor.__get__(value)
                if name != "__dict__":
                    attributes.append((name, member))
                elif type(member) is MappingProxyType or type(member) is dict:
                    attributes += member.items()
        return attributes
