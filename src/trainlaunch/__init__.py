"""Runs and supervises PyTorch training jobs."""

__version__ = "0.1.0"
