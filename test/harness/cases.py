import pytest


def in_full(*values, id=None):
    """A case of a parametrized test that the default run leaves to `scripts/test full`."""
    return pytest.param(*values, id=id, marks=pytest.mark.full)
