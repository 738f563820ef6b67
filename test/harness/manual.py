"""Reads the README and the pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.rst"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def quick_start():
    """The README's first commands, each with the lines of output that it shows."""
    block = re.search(r"code:: console\n\n((?: {4}.*\n|\n)+)", README.read_text())[1]
    steps = [step.splitlines() for step in re.sub(r"(?m)^ {4}", "", block).split("$ ")[1:]]
    return [(command, [line for line in shown if line.strip(".")]) for command, *shown in steps]
