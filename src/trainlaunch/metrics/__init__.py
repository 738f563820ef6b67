"""Turns the ranks' steps into progress, stragglers and findings, with no clock and no task.

On each host, `windows.py` adds a rank's steps up. The host sends them to the leader as
`reports.Metrics`. There `aggregator.py` books their time and runs the rules in `stragglers.py` and
`findings.py`. `supervisor/progress.py` drives both ends, and writes to the log and the record.
"""
