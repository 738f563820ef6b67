"""Reads from a rank's import log what to import ahead, and what the script will have changed."""

import logging
import marshal
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trainlaunch.inrank import import_log as log
from trainlaunch.warm.ahead import Place, differing, put
from trainlaunch.warm.ownership import Ownership
from trainlaunch.warm.variables_in_code import unsteady_writes


@dataclass(frozen=True)
class Entry:
    """An import of the running rank's."""

    name: str
    # From the importing line outwards.
    stack: list[Place] = field(default_factory=list)
    # Loaded since the entry before.
    files: list[str] = field(default_factory=list)
    # The variables that differed from those it was given, and its other surroundings.
    changed: dict[str, Any] = field(default_factory=dict)
    torch_is_set_up: bool = False
    is_seeded: bool = False
    # It came of a call into a library, not of an import statement or a lazy attribute.
    is_in_function: bool = False


class Foresight:
    """Follows the log, which grows while the rank runs, and over all attempts."""

    def __init__(self, path: str, ownership: Ownership) -> None:
        self._path, self._position = path, 0
        self._ownership = ownership
        self._given = self._adopted = log.described(log.surroundings())
        self._files: set[str] = set()
        self._surprises: set[str] = set()

    def new_entries(self) -> list[Entry]:
        records = []
        # The last record may be half written, and a script may empty /tmp.
        with suppress(OSError, EOFError, ValueError), open(self._path, "rb") as file:
            file.seek(self._position)
            while True:
                records.append(marshal.load(file))
                self._position = file.tell()
        self._surprises |= {record["surprise"] for record in records if "surprise" in record}
        return [Entry(**record) for record in records if "name" in record]

    def pass_by(self, entry: Entry) -> None:
        self._files.update(entry.files, (place[0] for place in entry.stack))

    def adopt(self, entry: Entry) -> set[str]:
        """Change the surroundings as the script had by then. Return what cannot be foreseen."""
        then = self._given | entry.changed if entry.stack else self._adopted
        for key in differing(then, self._adopted):
            if key == log.HANDLERS:  # Libraries only ask whether there are any.
                put(key, [logging.NullHandler()] * then[key])
            elif key == log.LEVEL:
                put(key, int(then[key]))
            elif key == log.PATH or key.startswith(log.BLOCKED) or not key.startswith("="):
                put(key, then.get(key))
        self._adopted = then
        unlike = differing(then, log.described(log.surroundings())) - {log.PATH}
        beyond_us = {key for key in unlike if key.startswith("=")}
        return {*beyond_us, *self._surprises, *self._computed(entry, differing(then, self._given))}

    def _computed(self, entry: Entry, changed: set[str]) -> Iterator[str]:
        """Those that have been set in a way that may vary, and those that might have been."""
        for file in filter(self._ownership.is_users, self._files):
            lines = [place[1] for place in entry.stack if place[0] == file]
            for write in unsteady_writes(os.path.abspath(file)):
                is_above = write.line < max(lines) if lines else not write.in_function
                if is_above or write.name in changed:
                    yield write.name
