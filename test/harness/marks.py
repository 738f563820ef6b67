"""Copied beside every test script, so that scripts and tests can wait for each other."""

import gc
import json
import os
import time
from pathlib import Path

# At the default, a fifth of the import of torch goes to collections that free nothing.
gc.set_threshold(1_000_000)

BASE = Path(os.environ.get("SM_MODEL_DIR", "/opt/ml/model")).parent
SHARED = BASE / ("marks" if (BASE / "marks").exists() else "checkpoints")
HOST = os.environ.get("SM_CURRENT_HOST", "")
RANK = int(os.environ.get("RANK") or json.loads(os.environ.get("SM_HOSTS", '[""]')).index(HOST))


def mark(name, value=None):
    draft = SHARED / f"draft-{RANK}-{os.getpid()}"
    draft.write_text(json.dumps(value))
    draft.rename(SHARED / f"{name}.{RANK}")


def await_marks(name, count=1):
    while len(list(SHARED.glob(f"{name}.*"))) < count:
        time.sleep(0.01)


def forever():
    while True:
        time.sleep(3600)
