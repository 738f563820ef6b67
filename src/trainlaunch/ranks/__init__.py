"""Looks at running ranks: their probes, their activity and their stacks."""
