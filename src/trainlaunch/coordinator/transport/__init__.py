"""Carries the coordinators' messages between a job's hosts, and notices when a host is lost."""
