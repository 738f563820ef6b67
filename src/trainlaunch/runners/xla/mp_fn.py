"""Imports a script and calls its `_mp_fn(index)`, as SageMaker's own XLA launcher does.

The arguments are `SCRIPT [ARGUMENTS]` or `-m MODULE [ARGUMENTS]`.
"""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any


def _import_script() -> Any:
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(sys.argv[0])
    file = Path(sys.argv[0]).resolve()
    sys.path.insert(0, str(file.parent))
    loader = SourceFileLoader(file.stem, str(file))  # The script's name may lack ".py".
    spec: Any = importlib.util.spec_from_file_location(file.stem, file, loader=loader)
    module = importlib.util.module_from_spec(spec)
    # pickle finds the script's classes by this name.
    sys.modules.setdefault(file.stem, module)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    script = _import_script()
    from torch_xla.distributed import xla_multiprocessing

    xla_multiprocessing.spawn(script._mp_fn)
