"""Runners: pure functions from a job to a Plan. They start nothing.

A new runner is one file or folder here, and one row in `job/runner_table.py`.
"""
