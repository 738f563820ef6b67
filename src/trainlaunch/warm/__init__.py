"""Warm start: ranks fork from a template that has imported torch."""
