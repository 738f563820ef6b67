"""Lays a job out on this machine."""
