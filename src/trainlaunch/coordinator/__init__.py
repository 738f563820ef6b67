"""Decides when a job starts, halts, restarts and ends. Begin with `machine.advance`.

Everything but `transport` is pure: it has no socket, clock or task.
"""
