"""Runs the real entrypoint as PID 1, on hosts made of Linux namespaces."""

from harness.cluster import Cluster, Host, Job
from harness.waiting import wait_until

__all__ = ["Cluster", "Host", "Job", "wait_until"]
