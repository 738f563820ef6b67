"""The table in docs/settings.md comes from the declarations. UPDATE_GOLDEN=1 rewrites it."""

import json
import os
import re
from pathlib import Path

from trainlaunch.job.settings import DECLARED

PAGE = Path(__file__).parents[2] / "docs/settings.md"


def spelled(default):
    if default is None or default == ():
        return "unset"
    if isinstance(default, float):
        return f"{default:g} s"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def test_the_page_is_up_to_date():
    table = "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(
        f"| `{name}` | {spelled(declared.default)} | {declared.metadata['meaning']} |\n"
        for name, declared in DECLARED.items()
    )
    current = re.sub(r"(?m)^\| Setting .*\n(\|.*\n)*", lambda _: table, PAGE.read_text())
    if os.environ.get("UPDATE_GOLDEN"):
        PAGE.write_text(current)
    assert table in PAGE.read_text()
    assert current == PAGE.read_text()
