"""Runs a job on this machine as SageMaker would, in plain processes or in containers."""
