"""This name has moved to `reading.py`."""

from trainlaunch.report.reading import printable

__all__ = ["printable"]
