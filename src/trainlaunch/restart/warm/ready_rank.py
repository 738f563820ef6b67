"""The child's side of a ready rank: it does the script's opening imports, and waits to run it.

Half an import cannot be undone. So an import that must not be done ahead ends this process, and the
supervisor starts another, which stops before that import.
"""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from trainlaunch.probe import as_main, bootstrap
from trainlaunch.probe.import_hook import after_import
from trainlaunch.restart.warm.link import StandbyLink, is_ours
from trainlaunch.restart.warm.opening import Import, Ownership, enter_code, opening_imports

_DEVICES = ("/dev/nvidia", "/dev/neuron", "/dev/infiniband/", "/dev/kfd", "/dev/accel")


def main() -> NoReturn:
    link = StandbyLink()
    argv, env = link.order["argv"], link.order["env"]
    as_main.take_command(argv)
    os.environ.clear()
    # Without our variables, a Python that an import starts is not taken for the running rank's.
    os.environ.update({name: value for name, value in env.items() if not is_ours(name)})
    ready_rank = ReadyRank(link)
    if why := enter_code(argv):
        link.quit(unfit=why)
    bootstrap.hide_site(has_pth=bootstrap.is_pth_installed())
    as_main.run_as_main(as_main.module_of(argv), argv[1], first=ready_rank.import_and_wait)


class ReadyRank:
    """Does the imports, and meanwhile sits on `sys.meta_path` to see what they import in turn."""

    def __init__(self, link: StandbyLink) -> None:
        self._link = link
        self._preload = as_main.preloads(link.order["env"])
        self._ownership = Ownership(link.order["job_folders"], self._preload, sys.path)

    def import_and_wait(self) -> None:
        link, path = self._link, sys.path[:]
        imports, installed = self._opening(path), self._ownership.installed()
        done = []
        sys.meta_path.insert(0, self)
        with DeviceGuard(self._refuse) as guard:
            for one in imports:
                if one.statement in link.order["stops_before"] or link.is_claimed():
                    break
                link.tell(importing=one.statement, has_torch="torch" in sys.modules)
                self._import(one)
                guard.check()
                done += [] if one.is_standard else [one.package]
            sys.meta_path.remove(self)
            link.tell(importing="", idle=done)
            link.is_claimed(within=None)
        importlib.invalidate_caches()
        if (imports, installed) != (self._opening(path), self._ownership.installed()):
            link.quit()  # The code or the packages have changed, so the rank must start cold.
        link.wait_for_go()
        bootstrap.start(has_pth=bootstrap.is_pth_installed())

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        self._link.find_spec()
        others = [getattr(f, "find_spec", None) for f in sys.meta_path if f is not self]
        spec = next(filter(None, (find(name, *where) for find in others if find)), None)
        # Libraries also call finders just to ask what is installed, and that runs no code.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if is_import and spec and spec.has_location and self._ownership.is_users(str(spec.origin)):
            self._refuse(f"it imports {name}, which is the job's own code")
        return spec

    def _opening(self, path: list[str]) -> list[Import]:
        argv, cwd = self._link.order["argv"], self._link.order["job_folders"][0]
        is_users = self._ownership.is_users
        return list(opening_imports(argv, cwd, self._preload, path, lambda _, it: is_users(it)))

    def _import(self, one: Import) -> None:
        module = as_main.module_of(self._link.order["argv"])
        is_script = bool(module) and one.importer in (module, f"{module}.__main__")
        if is_script:  # Python names the module's file once it has imported its packages.
            sys.argv[0] = sys.modules["__main__"].__file__ = one.file
        # Give the statement its real file and line, so that a warning points there.
        source = "\n" * (one.line - 1) + one.statement
        code = compile(source, one.file, "exec", dont_inherit=True)
        try:
            exec(code, {"__name__": "__main__" if is_script else one.importer})
        except BaseException as error:
            self._refuse(f"it raises {type(error).__name__}: {error}")

    def _refuse(self, why: str) -> NoReturn:
        self._link.quit(why=why)


class DeviceGuard(ExitStack):
    """Keeps imports away from the devices and from the attempt that is running.

    While the guard is entered, it calls `refuse` with what an import is about to do, or has done.
    """

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._refuse = refuse
        self._allowed: set[str] = set()
        self._is_over = False
        self.callback(setattr, self, "_is_over", True)
        after_import("torch", self._guard)

    def check(self) -> None:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            self._refuse("it starts CUDA")
        if opened := _open_devices() - self._allowed:
            self._refuse(f"it opens {min(opened).partition(' ')[2]}")

    def _guard(self, torch: Any) -> None:
        if self._is_over:
            return
        # Parts of torch hold their own reference to `_lazy_init`, but that still calls
        # `_cuda_init`.
        for module, name in ((torch.cuda, "_lazy_init"), (torch._C, "_cuda_init")):
            self._replace(module, name, lambda: self._refuse("it starts CUDA"))
        if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
            self._replace(c10d, "rendezvous", lambda: self._refuse("it joins the process group"))
        # `is_available()` then asks NVML, as nvidia-smi does, and leaves CUDA alone.
        self._replace(torch.cuda, "_nvml_based_avail", lambda: True)
        before = _open_devices()
        torch.cuda.device_count()
        self._allowed = _open_devices() - before

    def _replace(self, module: Any, name: str, answer: Callable[[], object]) -> None:
        """Replace a function. A library may keep the stand-in, so that later calls the real one."""

        def stand_in(*arguments: object, **options: object) -> object:
            return own(*arguments, **options) if self._is_over else answer()

        def restore() -> None:
            if getattr(module, name) is stand_in:
                setattr(module, name, own)

        own: Any = getattr(module, name, None)
        if own:
            setattr(module, name, stand_in)
            self.callback(restore)


def _open_devices() -> set[str]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{number}")).startswith(_DEVICES):
                found.add(f"{number} {target}")
    return found
