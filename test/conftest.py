import gc
import os
import shutil
from collections import Counter

import pytest

pytest.register_assert_rewrite("harness")

from harness import Cluster, hardware, mounts, needs, sandbox, trial  # noqa: E402

CI = os.environ.get("CI") == "true"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")
    parser.addoption("--warm", action="store_true", help="turn warm_start on in torchrun jobs")
    parser.addoption(
        "--backend", choices=["gloo", "nccl"], help="run the any_backend tests alone, on this one"
    )
    parser.addoption(
        "--plain-hosts", action="store_true", help="with --backend: hosts are not namespaces"
    )


def _backend(config):
    if not (name := config.option.backend):
        return hardware.Backend()
    gpus = hardware.find_gpus() if name == "nccl" and not config.option.collectonly else ()
    return hardware.Backend.chosen(name, gpus, os.environ)


def _has_plain_hosts(config):
    return bool(config.option.backend) and (config.option.plain_hosts or not needs.has_hosts())


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.option.backend == "nccl" and getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("Leave -n out on NCCL: one test's load would hide another's hang.")
    try:
        _backend(config)
    except hardware.NoGpuError as error:
        raise pytest.UsageError(str(error)) from None
    if folder := mounts.hidden_from_hosts():
        raise pytest.UsageError(
            f"Each test host has its own {folder}. Move the checkout and its Python out of it."
        )
    if sandbox.MARK not in os.environ:
        if capture := config.pluginmanager.getplugin("capturemanager"):
            capture.stop_global_capturing()  # It has taken stdin, which a debugger needs.
        if config.option.basetemp:  # pytest would delete it, and cannot once it is a mount point.
            shutil.rmtree(config.option.basetemp, ignore_errors=True)
        given = os.environ.get("PYTEST_ADDOPTS", "")
        os.environ["PYTEST_ADDOPTS"] = f"-o tmp_path_retention_policy=failed {given}"
        sandbox.enter(keep="pytest-of-*")
    os.environ["XDG_STATE_HOME"] = "/tmp/state"  # The tests' jobs are not this user's latest.
    if CI and not sandbox.has_namespaces():
        raise pytest.UsageError("With CI=true the tests need the right to make namespaces.")
    config.addinivalue_line("markers", "needs_root: it becomes another user")
    config.addinivalue_line("markers", "needs_programs(*names): it runs these")
    config.addinivalue_line("markers", "any_backend: it holds on Gloo and on NCCL")
    config.addinivalue_line("markers", "full: the default run leaves it to `scripts/test full`")


def pytest_report_header(config):
    lines = [f"sandbox: {os.environ[sandbox.MARK]}"]
    if (backend := _backend(config)).is_chosen:
        hosts = "plain processes" if _has_plain_hosts(config) else "namespaces"
        lines.append(f"back end: {backend.name}, on {len(backend.gpus)} GPU(s); hosts are {hosts}")
    return lines


def pytest_ignore_collect(collection_path, config):
    """The other files import packages that a GPU machine need not have."""
    if config.option.backend and collection_path.match("test_*.py"):
        return "mark.any_backend" not in collection_path.read_text() or None
    return None


def _is_wanted(item, config):
    if config.option.backend:
        return bool(item.get_closest_marker("any_backend"))
    is_named = all("::" in argument for argument in config.args)
    return config.option.full or is_named or not item.get_closest_marker("full")


def pytest_collection_modifyitems(config, items):
    """The other tests are deselected. A skip would mean that the machine lacks something."""
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item, config)])
    items[:] = [item for item in items if _is_wanted(item, config)]


def pytest_collection_finish():
    # At the defaults, an eighth of the quick tests' time goes to collections that free little.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_root"):
        needs.root()
    for marker in item.iter_markers("needs_programs"):
        needs.programs(*marker.args)


def _reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _no_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _no_skip_in_ci((yield))


def _no_skip_in_ci(report):
    if CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"With CI=true nothing may be left out, as this was {_reason(report)}."
    return report


def pytest_terminal_summary(terminalreporter, config):
    """Tell scripts/test what was left out, for it to list at the very end."""
    counts = Counter(map(_reason, terminalreporter.stats.get("skipped", [])))
    lines = [f"{count} test{'s' * (count > 1)}, {why}" for why, count in counts.most_common()]
    if not sandbox.has_namespaces():
        lines.append("the sandbox's own /tmp and PID namespace, for lack of the right to make them")
    if "LEFT_OUT" in os.environ and not hasattr(config, "workerinput"):
        with open(os.environ["LEFT_OUT"], "a") as file:
            file.writelines(f"{os.environ['TOX_ENV_NAME']}: {line}\n" for line in lines)


@pytest.fixture(scope="session")
def backend(pytestconfig, tmp_path_factory):
    backend = _backend(pytestconfig)
    if backend.is_chosen:
        folder, plain = tmp_path_factory.mktemp("trial"), _has_plain_hosts(pytestconfig)
        if problem := trial.problem(Cluster(folder, backend=backend, plain=plain)):
            pytest.exit(problem, returncode=pytest.ExitCode.USAGE_ERROR)
    return backend


@pytest.fixture
def cluster(tmp_path, request, backend):
    cluster = Cluster(
        tmp_path,
        warm=request.config.getoption("--warm"),
        backend=backend,
        plain=_has_plain_hosts(request.config),
        any_backend=bool(request.node.get_closest_marker("any_backend")),
    )
    yield cluster
    cluster.close()
