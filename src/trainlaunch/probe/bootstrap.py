"""The bootstrap hook, which runs in every Python below the entry point.

It starts the probe in the script, in a rank, and in any process that imports torch. A helper such
as pip or a compiler gets no thread and no socket, and reports only if it raises. To keep helpers
quick, the top of this file imports only what a new Python has loaded already.
"""

from __future__ import annotations

import atexit
import os
import sys

from . import import_hook
from .isolation import Contained, contained

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .link import Link
    from .reporter import Probe
    from .steps import Steps

# The script keeps this variable, so that its children get the hook too. `trainlaunch.pth` and
# `sitecustomize.py` spell out the same name.
VARIABLE = "_trainlaunch_probe"
SITE = os.path.join(os.path.dirname(__file__), "site")
# This is `quick_exit.VARIABLE`, repeated so that only a job with ready ranks imports that module.
_FAILURE_MARK = "_TRAINLAUNCH_FAILED"
# We remember this many failed children, and this many characters of each one's command.
MOST_CHILDREN, _COMMAND = 16, 500
_SPAWN = "torch.multiprocessing.spawn"
_WORKER_SIGNALS = "torch.utils.data._utils.signal_handling"
_C10D = "torch.distributed.distributed_c10d"
_AGENTS = "torch.distributed.elastic.rendezvous.static_tcp_rendezvous"
# These letters, in the variable's `duties`, ask for more than the plain probe.
CHECK_ORDER, COUNT_STEPS, LOOK_FOR_NAN = "o", "s", "n"
# The script waits the first number of seconds for the supervisor, and other processes the second.
_WELCOME_PATIENCE, _PATIENCE = 30.0, 2.0

_optional = Contained("failures will be explained in less detail")


def variable(slot: int, address: str, duties: str, parent: int = 0, rank_id: str = "") -> str:
    """Make the value of `VARIABLE`.

    `parent` is the pid of the nearest Python above the process that will read the value, and
    `rank_id` is what `_own_rank_id` gave in that Python.
    """
    # Scripts pass their environment through shells unquoted, so avoid special characters.
    return ",".join((str(slot), address, duties, str(parent), rank_id, SITE))


def start(*, has_pth: bool) -> None:
    hide_site(has_pth=has_pth)
    Bootstrap()
    if failure_mark := os.environ.pop(_FAILURE_MARK, None):
        from . import quick_exit

        quick_exit.install(failure_mark)


def is_pth_installed() -> bool:
    """A warm rank asks this, as it starts the hook without going through `sitecustomize`."""
    return any(os.path.exists(f"{entry}/trainlaunch.pth") for entry in sys.path)


def hide_site(*, has_pth: bool) -> None:
    """Hide our PYTHONPATH entry from the script, if `trainlaunch.pth` can do that entry's job."""
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if has_pth and SITE in search_path:
        # A child that inherits the real environment keeps the folder, as it may be another Python.
        os.environ["PYTHONPATH"] = os.pathsep.join(e for e in search_path if e != SITE)
        if search_path == [SITE]:
            del os.environ["PYTHONPATH"]
        os.putenv("PYTHONPATH", os.pathsep.join(search_path))


class Bootstrap:
    """The hooks of one process, and its probe once that has been started."""

    def __init__(self) -> None:
        slot, self._address, self._duties, parent, rank_id, _ = os.environ[VARIABLE].split(",", 5)
        self._slot = int(slot)
        self._probe: Probe | None = None
        self._steps: Steps | None = None
        self._has_tried_to_start = self._is_fork_of_script = False
        # A forked child closes these.
        self._links: list[Link] = []
        # The first Python is the one with no other Python between itself and the keeper.
        self._is_first = int(parent) in (0, os.getpid())
        self._failed_children: list[tuple[int, int, str]] = []
        self._update_variable()
        self._install_hooks()
        if not self._is_first and _own_rank_id() != rank_id:
            from . import registration

            self._tell(**registration.assigned())
        elif self._is_first and not _is_tool():
            self._start_probe()

    def _update_variable(self) -> None:
        os.environ[VARIABLE] = variable(
            self._slot, self._address, self._duties, os.getpid(), _own_rank_id()
        )

    def _install_hooks(self) -> None:
        atexit.register(self._report_uncaught)
        os.register_at_fork(after_in_child=self._reset_after_fork)
        # A multiprocessing worker may import torch just to unpickle its work, which needs no probe.
        if "-c from multiprocessing" not in " ".join(getattr(sys, "orig_argv", ())):
            import_hook.before_import("torch", self._start_probe)
        _after_import("torch", self._hook_torch)
        _after_import("subprocess", self._watch_children)
        _after_import("multiprocessing.popen_fork", self._watch_children)
        _after_import("multiprocessing.process", self._watch_targets)
        _after_import(_WORKER_SIGNALS, self._watch_workers)
        _after_import(_C10D, self._watch_ranks)
        _after_import(_AGENTS, self._watch_agents)

    def _start_probe(self) -> Probe | None:
        """Return this process's probe. Only the first call tries to start one."""
        if not self._has_tried_to_start:
            self._has_tried_to_start = True
            with _optional:
                from . import link, reporter

                self._probe = reporter.Probe(self._connect(link.SCRIPT, _WELCOME_PATIENCE))
                self._probe.follow_script(is_first=self._is_first)
        return self._probe

    def _connect(self, role: str, patience: float) -> Link:
        from .link import Link

        link = Link(self._address, slot=self._slot, role=role, is_first=self._is_first)
        self._links.append(link)
        # Wait for the supervisor's reply. It must find our place in the process tree while we live.
        link.receive(patience)
        return link

    def _hook_torch(self, torch: Any) -> None:
        if self._probe:
            self._probe.tell(has_torch=True)
        if CHECK_ORDER in self._duties:
            from . import order_check

            order_check.install(torch)
        if COUNT_STEPS in self._duties and not self._steps:
            with Contained("steps cannot be counted with this torch"):
                from .steps import Steps

                self._steps = Steps(torch, self._start_probe, LOOK_FOR_NAN in self._duties)

    def _watch_ranks(self, module: Any) -> None:
        from . import registration

        registration.watch_ranks(module, self._register)

    def _watch_agents(self, module: Any) -> None:
        from . import registration

        registration.watch_agents(module, self._register)

    def _watch_workers(self, module: Any) -> None:
        """Start a probe in each data-loader worker, once torch has set its own signal handlers."""
        set_handlers = module._set_worker_signal_handlers

        def start_worker() -> None:
            import faulthandler

            # Otherwise faulthandler would count as enabled after torch has replaced its handlers.
            faulthandler.disable()
            set_handlers()
            if self._steps:
                self._steps.turn_off()
            with _optional:
                from . import link, reporter

                connection = self._connect(link.WORKER, _PATIENCE)
                reporter.Probe(connection, in_worker=True, samples=bool(self._steps))

        module._set_worker_signal_handlers = start_worker

    def _reset_after_fork(self) -> None:
        while self._links:
            self._links.pop().close_in_child()
        self._is_fork_of_script |= self._probe is not None
        self._probe, self._failed_children = None, []
        self._has_tried_to_start = self._is_first = False

    def _tell(self, **message: object) -> None:
        if probe := self._start_probe():
            probe.tell(**message)

    def _register(self, registration: dict[str, object]) -> None:
        # The script may have set LOCAL_RANK. Record it, or its children would pass for new ranks.
        if VARIABLE in os.environ:
            self._update_variable()
        self._tell(registration=registration)

    def _watch_children(self, module: Any) -> None:
        """Only a parent learns how its child has ended, so watch `Popen.returncode`."""
        bootstrap = self

        class ReturnCode:
            def __set__(self, child: Any, code: int | None) -> None:
                has_just_ended = vars(child).get("returncode") is None
                vars(child)["returncode"] = code
                if has_just_ended and type(code) is int and (pid := getattr(child, "pid", None)):
                    bootstrap._note_child(pid, code, getattr(child, "args", ""))

        module.Popen.returncode = ReturnCode()

    def _note_child(self, pid: int, status: int, arguments: object) -> None:
        child = pid, status, str(arguments)[:_COMMAND] if status else ""
        if self._probe:
            self._probe.note_child(*child)
        elif status:
            self._failed_children = [*self._failed_children, child][-MOST_CHILDREN:]

    def _watch_targets(self, module: Any) -> None:
        """Wrap each process's `run`, since multiprocessing catches whatever that raises."""
        bootstrap = module.BaseProcess._bootstrap

        def watched_bootstrap(process: Any, *arguments: Any, **options: Any) -> Any:
            run, own = process.run, vars(process)

            def watched_run() -> None:
                # The script may pickle the process, and our wrapper can't be pickled.
                del process.run
                try:
                    run()
                except BaseException as error:
                    self._report_target(error)
                    raise

            if "run" not in own:
                process.run = watched_run
            if own.get("_target") is getattr(sys.modules.get(_SPAWN), "_wrap", self):
                self._tell(index=own["_args"][1])
            if self._is_fork_of_script and not _is_torchs(own.get("_target")):
                with _optional:
                    self._allow_stack_dump()
            return bootstrap(process, *arguments, **options)

        module.BaseProcess._bootstrap = watched_bootstrap

    def _allow_stack_dump(self) -> None:
        """Let the supervisor ask for this fork's stack, as a stuck pool worker hangs the script."""
        import faulthandler

        from . import link

        connection = self._connect(link.FORK, patience=0)
        faulthandler.register(link.STACK_SIGNAL, connection.fd, all_threads=False)

    def _report_target(self, error: BaseException) -> None:
        trace = error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        if not isinstance(error, SystemExit):
            self._report(error)
            return
        while trace and trace.tb_next:
            trace = trace.tb_next
        # mp.spawn calls `sys.exit` in its `except` block, so the context is the real error.
        if trace and trace.tb_frame.f_globals.get("__name__") == _SPAWN and error.__context__:
            self._report(error.__context__)
        elif self._probe and error.code not in (None, 0):
            self._probe.note_exit(error, False)

    def _report_uncaught(self) -> None:
        if hasattr(sys, "last_value"):
            from . import raised

            if error := raised.uncaught():
                self._report(error)

    def _report(self, error: BaseException) -> None:
        if self._probe:
            self._probe.report_end(error)
        elif not self._has_tried_to_start:
            self._has_tried_to_start = True
            with contained:  # If this fails, the helper's output still has the traceback.
                self._report_as_helper(error)

    def _report_as_helper(self, error: BaseException) -> None:
        """Report without a probe. A script may start thousands of helpers, so this loads little."""
        from . import link, raised

        connection = self._connect(link.HELPER, _PATIENCE)
        for pid, status, command in self._failed_children:
            connection.send({"reaped": pid, "status": status, "command": command})
        crash = raised.describe(error, with_text="traceback" in sys.modules)
        answer = {"has_torch": "torch" in sys.modules}
        failing = not raised.hook_may_have_exited()
        connection.send({"answer": answer, "crash": crash, "failing": failing})
        while connection.receive(_PATIENCE) not in (link.RESUME, b""):
            pass


def _after_import(name: str, act: Callable[[Any], None]) -> None:
    def act_optionally(module: Any) -> None:
        with _optional:
            act(module)

    import_hook.after_import(name, act_optionally)


def _is_torchs(target: object) -> bool:
    """Say whether torch owns the target. Its loader workers and ranks get a full probe instead."""
    return str(getattr(target, "__module__", "")).startswith("torch.")


def _own_rank_id() -> str:
    """Join the variables that a launcher sets differently for each rank.

    A child whose values differ from its parent's is a new rank.
    """
    rank_id = os.environ.get("LOCAL_RANK", "0") + os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    return "".join(filter(str.isalnum, rank_id))


def _is_tool() -> bool:
    """Say whether this Python runs `-c` or pip, neither of which is the training script."""
    program = os.path.basename(sys.argv[0])
    is_pip_module = getattr(sys, "orig_argv", [])[1:3] == ["-m", "pip"]
    return program == "-c" or program.rstrip("0123456789.") == "pip" or is_pip_module
