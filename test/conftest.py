import os
import shutil
from collections import Counter

import pytest

pytest.register_assert_rewrite("harness")

from harness import Cluster, needs, sandbox  # noqa: E402

CI = os.environ.get("CI") == "true"


def pytest_addoption(parser):
    parser.addoption("--warm", action="store_true", help="turn warm_start on in torchrun jobs")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if sandbox.MARK not in os.environ:
        if capture := config.pluginmanager.getplugin("capturemanager"):
            capture.stop_global_capturing()  # It has taken stdin, which a debugger needs.
        if config.option.basetemp:  # pytest would delete it, and cannot once it is a mount point.
            shutil.rmtree(config.option.basetemp, ignore_errors=True)
        given = os.environ.get("PYTEST_ADDOPTS", "")
        os.environ["PYTEST_ADDOPTS"] = f"-o tmp_path_retention_policy=failed {given}"
        sandbox.enter(keep="pytest-of-*")
    if CI and not sandbox.has_namespaces():
        raise pytest.UsageError("With CI=true the tests need the right to make namespaces.")
    config.addinivalue_line("markers", "needs_root: it becomes another user")
    config.addinivalue_line("markers", "needs_programs(*names): it runs these")


def pytest_report_header():
    return f"sandbox: {os.environ[sandbox.MARK]}"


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


@pytest.fixture
def cluster(tmp_path, request):
    cluster = Cluster(tmp_path, warm=request.config.getoption("--warm"))
    yield cluster
    cluster.close()
