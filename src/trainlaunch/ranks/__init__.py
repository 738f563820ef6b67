"""Follows this host's ranks: which processes they are, what their probes report, and stalls."""
