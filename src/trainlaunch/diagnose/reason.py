"""These names have moved to `verdict.py`."""

from trainlaunch.diagnose.verdict import in_stage, one_line, reason, stall_warning, summary

__all__ = ["in_stage", "one_line", "reason", "stall_warning", "summary"]
