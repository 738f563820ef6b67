"""The entrypoint of PyTorch training containers on Amazon SageMaker."""

__version__ = "0.1.0"
