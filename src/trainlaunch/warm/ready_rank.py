"""A rank of the next attempt. It imports what its predecessor did, and waits to run the script."""

import importlib
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from trainlaunch.inrank import import_log, scout
from trainlaunch.inrank.as_main import run_as_main
from trainlaunch.warm import forked
from trainlaunch.warm.ahead import ALWAYS_READ, Import, Importer, package_of, replaced
from trainlaunch.warm.foresight import Entry, Foresight
from trainlaunch.warm.hidden import Hidden, undo
from trainlaunch.warm.link import Link
from trainlaunch.warm.manners import Manners, random_states
from trainlaunch.warm.ownership import Ownership

_LOOK_INTERVAL = 1.0


def main() -> NoReturn:
    link = Link()
    argv, env = link.order["argv"], link.order["env"]
    ownership = Ownership(link.order["job_folders"], link.order["preload"] or [])
    # Without ours, a Python that an import starts is not taken for a part of the running rank.
    forked.take_command(argv, {k: v for k, v in env.items() if not import_log.is_ours(k)})
    if why := forked.enter_code(argv):
        link.quit(unfit=why)
    scout.hide_site(has_pth=forked.has_pth())
    given = import_log.surroundings()
    imports = Preloader(link, ownership).run()
    undo(given)
    link.wait_for_go()
    importlib.invalidate_caches()
    forked.start_scout()

    def note_surprise(key: str) -> None:
        with suppress(OSError):
            import_log.append(env[import_log.VARIABLE], surprise=key)

    Hidden(imports, note_surprise)
    run_as_main(forked.module_of(argv), argv[1])


class Preloader:
    """Imports until it is claimed. A module that it must leave out ends the process, as half an
    import can't be undone, and the supervisor starts another. As a finder it sees every import.
    """

    def __init__(self, link: Link, ownership: Ownership) -> None:
        self._link, self._ownership = link, ownership
        self._chosen: list[str] | None = link.order["preload"]
        self._left_out = set(link.order["left_out"])
        log = link.order["env"][import_log.VARIABLE]
        self._foresight = Foresight(log, ownership)
        self._importer = Importer(os.path.dirname(log))
        self._manners = Manners(self._give_up)
        self._imports: list[Import] = []
        self._tried: set[str] = set()
        self._name = ""

    def run(self) -> list[Import]:
        link, installed = self._link, self._ownership.installed()
        entries = [*self._foresight.new_entries(), *map(Entry, self._chosen or ())]
        # Libraries take a `__main__` without a file for a notebook.
        with self._manners, replaced(sys.modules["__main__"], "__file__", link.order["argv"][1]):
            while not link.is_claimed():
                link.restart_clock()
                for entry in entries:
                    if not link.is_claimed():
                        self._consider(entry)
                link.tell(idle=[done.name for done in self._imports])
                while not (entries := self._foresight.new_entries()):
                    is_claimed = link.is_claimed(within=_LOOK_INTERVAL)
                    if is_claimed or installed != self._ownership.installed():
                        break
                if installed != self._ownership.installed():
                    break
        if installed != self._ownership.installed():
            link.quit(outdated=True)
        return self._imports

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        self._link.find_spec()
        if not import_log.is_import(sys._getframe()):
            return None
        self._tried.add(name)
        if self._is_left_out(name):
            self._give_up("")
        spec = self._find(name, *where)
        if self._is_users(spec):
            self._give_up(f"it imports {name}, which is the job's own code")
        return spec

    def _consider(self, entry: Entry) -> None:
        self._foresight.pass_by(entry)
        self._name = name = entry.name
        is_named = name in (self._chosen or ())
        if name in sys.modules or (name in self._tried and not is_named):
            return
        if self._is_left_out(name) or not self._is_chosen(name):
            return
        unforeseen = self._foresight.adopt(entry)
        is_new = package_of(name) not in sys.modules
        spec = self._find(package_of(name), None) if is_new else None
        if is_new and (not spec or self._is_users(spec)):
            if is_named:
                self._skip("it is the job's own code" if spec else "it is not installed")
        elif is_new and entry.torch_is_set_up and self._chosen is None:
            self._skip("it is imported after torch has been set up, and may read that")
        elif known := sorted(unforeseen & ALWAYS_READ):
            self._skip(f"the script changes {known[0][1:]} before it imports it")
        elif is_named or self._exists(name):
            self._load(entry, unforeseen)

    def _load(self, entry: Entry, unforeseen: set[str]) -> None:
        self._link.tell(importing=entry.name)
        drawn = random_states() if entry.is_seeded else {}
        sys.meta_path.insert(0, self)
        try:
            place = entry.stack[0] if entry.stack else ("", 1, "__main__")
            done = self._importer.load(entry.name, place, is_in_function=entry.is_in_function)
        except BaseException as error:
            self._give_up(f"its import raises {type(error).__name__}: {error}")
        sys.meta_path.remove(self)
        if read := done.depends_on(unforeseen):
            what = read[0].removeprefix("=")
            self._give_up(f"it depends on {what}, which the script may set differently next time")
        if drawn.items() - random_states().items():
            self._give_up("it draws random numbers, and the script has set a seed by then")
        self._manners.check()
        self._imports.append(done)
        self._link.tell(importing="", has_torch="torch" in sys.modules)

    def _is_chosen(self, name: str) -> bool:
        return self._chosen is None or any(
            f"{name}.".startswith(f"{chosen}.") or chosen.startswith(f"{name}.")
            for chosen in self._chosen
        )

    def _is_left_out(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{other}.") for other in self._left_out)

    def _exists(self, name: str) -> bool:
        """The log also has what the rank tried in vain, and the parts of the user's packages."""
        if not (parent := name.rpartition(".")[0]):
            return True
        path = getattr(sys.modules.get(parent), "__path__", None)
        spec = None if path is None else self._find(name, path)
        return bool(spec) and not self._is_users(spec)

    def _find(self, name: str, *where: Any) -> ModuleSpec | None:
        others = [getattr(f, "find_spec", None) for f in sys.meta_path if f is not self]
        return next(filter(None, (find(name, *where) for find in others if find)), None)

    def _is_users(self, spec: ModuleSpec | None) -> bool:
        if spec and spec.has_location:
            return self._ownership.is_users(str(spec.origin))
        return False

    def _skip(self, why: str) -> None:
        self._left_out.add(self._name)
        self._link.tell(skipped=self._name, why=why)

    def _give_up(self, why: str) -> NoReturn:
        self._link.quit(left_out=self._name, why=why)
