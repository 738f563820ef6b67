def pytest_addoption(parser):
    parser.addoption("--grid", action="store_true", help="take every script through every fault")


def pytest_configure(config):
    config.addinivalue_line("markers", "grid: it runs only with --grid")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--grid", False):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("grid")])
        items[:] = [item for item in items if not item.get_closest_marker("grid")]
