"""A Docker Engine, a base image and the SageMaker SDKs, for a machine that can pull no image."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
