"""`SETTLED_AFTER` is defined in `link.py`."""

from .link import SETTLED_AFTER

__all__ = ["SETTLED_AFTER"]
