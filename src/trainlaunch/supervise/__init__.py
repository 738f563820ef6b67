"""Runs a Plan: processes, signals, output and attempts."""
