"""Runs in every Python below the entry point, and starts the probe in those that need one.

A helper such as pip or a compiler gets no thread and no socket, and is heard from only if it
raises. So this file imports only what a new Python has loaded already.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The script must have it, to pass it on. `trainlaunch.pth` and `sitecustomize` have this name too.
VARIABLE = "_trainlaunch_probe"
SITE = os.path.join(os.path.dirname(__file__), "site")
# Set where hosts share checkpoints. `unfinished` has this name too.
_SENTINELS = "_trainlaunch_sentinels"
# Set where ranks are made ready for a restart. `import_log` has this name too.
_IMPORT_LOG = "_TRAINLAUNCH_IMPORT_LOG"
# Of the children that have failed, this many are remembered, with this much of their commands.
MOST_CHILDREN, _COMMAND = 16, 500
_SPAWN = "torch.multiprocessing.spawn"
_WORKER = "torch.utils.data._utils.worker"
_WORKER_SIGNALS = "torch.utils.data._utils.signal_handling"
_C10D = "torch.distributed.distributed_c10d"
_AGENTS = "torch.distributed.elastic.rendezvous.static_tcp_rendezvous"
# What the scout is to do, beyond starting the probe.
CHECK_ORDER, COUNT_STEPS = "o", "s"


def variable(slot: int, address: str, duties: str, above: int = 0, seat: str = "") -> str:
    """`above` is the pid of the nearest Python above the reader, and `seat` is that one's."""
    # Scripts pass their environment through shells, unquoted.
    return ",".join((str(slot), address, duties, str(above), seat, SITE))


def start(load: Callable[[str], Any], *, has_pth: bool) -> None:
    hide_site(has_pth=has_pth)
    Scout(load)
    if log := os.environ.pop(_IMPORT_LOG, None):
        load("quick_exit").install(log)
        seeds = load("seeds").Seeds(load("import_hook").after_import)
        sys.meta_path.insert(0, load("import_log").ImportLog(log, seeds))


def hide_site(*, has_pth: bool) -> None:
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if has_pth and SITE in search_path:
        # The script sees its own PYTHONPATH. A child that inherits ours may be another Python.
        os.environ["PYTHONPATH"] = os.pathsep.join(e for e in search_path if e != SITE)
        if search_path == [SITE]:
            del os.environ["PYTHONPATH"]
        os.putenv("PYTHONPATH", os.pathsep.join(search_path))


class Scout:
    def __init__(self, load: Callable[[str], Any]) -> None:
        slot, self._address, self._duties, above, seat, _ = os.environ[VARIABLE].split(",", 5)
        self._slot = int(slot)
        self._load = load
        self._probe: Any = None
        self._steps: Any = None
        # No Python stands between it and the keeper.
        self._is_first = int(above) in (0, os.getpid())
        self._failed_children: list[tuple[int, int, str]] = []
        self._pass_on()
        self._hook()
        if not self._is_first and _seat() != seat:
            self._tell(**load("joining").assigned())
        elif self._is_first and not _is_tool():
            self._wake()

    def _pass_on(self) -> None:
        os.environ[VARIABLE] = variable(
            self._slot, self._address, self._duties, os.getpid(), _seat()
        )

    def _hook(self) -> None:
        hook, load = self._load("import_hook"), self._load
        if _SENTINELS in os.environ:
            load("unfinished").install()
        atexit.register(self._report_uncaught)
        os.register_at_fork(after_in_child=self._forget)
        # Its workers import torch only to unpickle their work.
        if "-c from multiprocessing" not in " ".join(getattr(sys, "orig_argv", ())):
            hook.before_import("torch", self._wake)

        def after(name: str, act: Callable[[Any], None]) -> None:
            hook.after_import(name, lambda module: _spare_script(lambda: act(module)))

        if COUNT_STEPS in self._duties:
            hook.after_import("torch", self._count_steps)
        if CHECK_ORDER in self._duties:
            after("torch", lambda torch: load("order_check").install(torch))
        after("subprocess", self._watch_children)
        after("multiprocessing.popen_fork", self._watch_children)
        after("multiprocessing.process", self._watch_targets)
        after(_WORKER_SIGNALS, self._watch_workers)
        after(_C10D, lambda module: load("joining").watch_ranks(module, self._claim))
        after(_AGENTS, lambda module: load("joining").watch_agents(module, self._claim))

    def _wake(self) -> None:
        if not self._probe:
            _spare_script(lambda: setattr(self, "_probe", self._new_probe(listens=True)))

    def _new_probe(self, *, listens: bool) -> Any:
        return self._load("probe").Probe(
            self._slot, self._address, self._load, is_first=self._is_first, listens=listens
        )

    def _count_steps(self, torch: Any) -> None:
        def new_meter() -> Any:
            return self._load("meter").Meter(lambda: self._connect("steps"), self._load)

        try:
            for name in ("meter", "sampler"):  # Now, as what fails in a hook could fail the script.
                self._load(name)
            counters = self._load("inspector").batches, self._load("raised").note_step
            self._steps = self._steps or self._load("steps").Steps(torch, new_meter, *counters)
        except Exception as error:
            sys.stderr.write(f"trainlaunch: steps cannot be counted with this torch: {error!r}\n")

    def _connect(self, purpose: str, *, blocking: bool = True) -> Any:
        greeting = f"{self._slot} {purpose} 0"
        return self._load("probe").Link(self._address, greeting, blocking=blocking)

    def _watch_workers(self, module: Any) -> None:
        """A data-loader worker begins by taking over the fatal signals, so our dump comes after."""
        set_handlers = module._set_worker_signal_handlers

        def dump_faults() -> None:
            link = self._connect("worker-faults", blocking=False)
            self._load("fault_dump").FaultDump(link.fd)

        def set_handlers_and_dump() -> None:
            import faulthandler

            faulthandler.disable()  # Else it would count as on, though torch replaces its handlers.
            set_handlers()
            _spare_script(dump_faults)

        module._set_worker_signal_handlers = set_handlers_and_dump

    def _show_worker(self) -> None:
        self._steps.stand_by()
        self._load("probe").show_worker(lambda: self._connect("worker"), self._load("inspector"))

    def _forget(self) -> None:
        if self._probe:
            self._probe.forsake()
        self._probe, self._is_first, self._failed_children = None, False, []
        if self._steps:
            self._load("raised").last_step.clear()

    def _tell(self, **news: object) -> None:
        self._wake()
        if self._probe:
            self._probe.tell(**news)

    def _claim(self, claim: dict[str, object]) -> None:
        if VARIABLE in os.environ:  # It may have given itself a seat, which its helpers inherit.
            self._pass_on()
        self._tell(claim=claim)
        if self._steps and claim.get("stage") == "joined" and not claim.get("of_agent"):
            self._steps.note_joined()

    def _watch_children(self, module: Any) -> None:
        """Only a parent learns how its child has ended. It keeps that in `Popen.returncode`."""
        scout = self

        class ReturnCode:
            def __set__(self, child: Any, code: int | None) -> None:
                is_news = vars(child).get("returncode") is None
                vars(child)["returncode"] = code
                if is_news and type(code) is int and (pid := getattr(child, "pid", None)):
                    scout._note_child(pid, code, getattr(child, "args", ""))

        module.Popen.returncode = ReturnCode()

    def _note_child(self, pid: int, status: int, arguments: object) -> None:
        child = pid, status, str(arguments)[:_COMMAND] if status else ""
        if self._probe:
            self._probe.note_child(*child)
        elif status:
            self._failed_children = [*self._failed_children, child][-MOST_CHILDREN:]

    def _watch_targets(self, module: Any) -> None:
        """multiprocessing catches the exception of a process's target, so it is never uncaught."""
        bootstrap = module.BaseProcess._bootstrap

        def watched_bootstrap(process: Any, *arguments: Any, **options: Any) -> Any:
            run, own = process.run, vars(process)

            def watched_run() -> None:
                del process.run  # The script may pickle its process.
                try:
                    run()
                except BaseException as error:
                    self._report_target(error)
                    raise

            if "run" not in own:
                process.run = watched_run
            if own.get("_target") is getattr(sys.modules.get(_SPAWN), "_wrap", self):
                self._tell(index=own["_args"][1])
            if self._steps and getattr(own.get("_target"), "__module__", "") == _WORKER:
                _spare_script(self._show_worker)
            return bootstrap(process, *arguments, **options)

        module.BaseProcess._bootstrap = watched_bootstrap

    def _report_target(self, error: BaseException) -> None:
        trace = error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        if not isinstance(error, SystemExit):
            self._report(error)
            return
        while trace and trace.tb_next:
            trace = trace.tb_next
        # mp.spawn exits in the block in which it has caught the exception.
        if trace and trace.tb_frame.f_globals.get("__name__") == _SPAWN and error.__context__:
            self._report(error.__context__)
        elif self._probe and error.code not in (None, 0):
            self._probe.note_exit(error, False)

    def _report_uncaught(self) -> None:
        if hasattr(sys, "last_value") and (error := self._load("raised").uncaught()):
            self._report(error)

    def _report(self, error: BaseException) -> None:
        if _SENTINELS in os.environ:
            self._load("unfinished").note_failure(error)
        if self._probe:
            self._probe.leave(error)
            return
        # A helper may lie beside a `select.py` of the user's, which it has never imported.
        own_path, library = sys.path, os.path.dirname(os.__file__)
        sys.path = [entry for entry in own_path if str(entry).startswith(library)]
        try:
            self._probe = self._new_probe(listens=False)
            for child in self._failed_children:
                self._probe.note_child(*child)
            self._probe.leave(error)
        except Exception:
            pass  # Its traceback is in its output.
        finally:
            sys.path = own_path


def _spare_script(act: Callable[[], None]) -> None:
    try:
        act()
    except Exception as error:
        sys.stderr.write(f"trainlaunch: failures will be explained in less detail: {error!r}\n")


def _seat() -> str:
    """What a launcher sets differently for each of its ranks."""
    seat = os.environ.get("LOCAL_RANK", "0") + os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    return "".join(filter(str.isalnum, seat))


def _is_tool() -> bool:
    """A one-liner, or pip."""
    program = os.path.basename(sys.argv[0])
    is_pip = program.rstrip("0123456789.") == "pip" or getattr(sys, "orig_argv", [])[1:3] == [
        "-m",
        "pip",
    ]
    return program == "-c" or is_pip
