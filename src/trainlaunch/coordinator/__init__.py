"""Decides the course of a job. All but `transport` is pure: start with `machine.advance`."""
