"""Composes the top of a script: its opening imports, and then more imports among other deeds."""

import random
import textwrap
from dataclasses import dataclass

# Third parties' modules. Each has a `seen` that the script prints.
LIBRARIES = {
    "reader.py": """
        import os
        seen = os.environ.get("FIRST"), os.getenv("SECOND")
    """,
    "builder.py": """
        from reader import seen
    """,
    "lister.py": """
        import os
        seen = sorted((k, v) for k, v in os.environ.items() if k in ("FIRST", "SECOND", "THIRD"))
    """,
    "writer.py": """
        import os
        os.environ["SECOND"] = "the writer's"
        seen = os.environ.setdefault("THIRD", "the writer's")
    """,
    "talker.py": """
        import atexit, sys, warnings
        print("talker is loading")
        print("talker on stderr", file=sys.stderr)
        warnings.warn("talker is old", FutureWarning, stacklevel=2)
        atexit.register(print, "talker is leaving")
        seen = sys.argv[0].endswith("train.py")
    """,
    "logs.py": """
        import logging
        seen = logging.getLogger().hasHandlers()
        logging.basicConfig(format="the library's format: %(message)s")
    """,
    "streams.py": """
        import os, sys
        seen = type(sys.stdout).__name__, os.path.basename(os.getcwd()) == "usr"
    """,
    "hooks.py": """
        import signal
        seen = signal.signal(signal.SIGUSR2, signal.SIG_IGN) == signal.SIG_DFL
    """,
    "dice.py": """
        import random
        random.random()
        seen = None
    """,
    "lazy/__init__.py": """
        import importlib
        def __getattr__(name):
            if name != "seen":
                raise AttributeError(name)
            globals()[name] = importlib.import_module("lazy.part").seen
            return globals()[name]
    """,
    "lazy/part.py": """
        import os
        seen = os.environ.get("THIRD")
    """,
    "plot/__init__.py": """
        import sys
        def use():
            return "plot.pyplot" in sys.modules or hasattr(sys.modules["plot"], "pyplot")
    """,
    "plot/pyplot.py": """
        import logging, os
        logging.getLogger("plot").setLevel(logging.ERROR)
        seen = os.environ.get("FIRST")
    """,
    "optional.py": """
        try:
            from dice import seen
        except ImportError:
            seen = "no dice"
    """,
    "plugin.py": """
        import own
        seen = own.__name__
    """,
    "base.py": """
        def scale():
            return 1
        seen = None
    """,
    "binder.py": """
        from base import scale
        seen = scale()
    """,
    "patcher.py": """
        import base
        base.scale, seen = lambda: 3, base.scale()
    """,
    "seeder.py": """
        import random
        random.seed(7)
        seen = random.random()
    """,
    "locker.py": """
        import multiprocessing
        lock, seen = multiprocessing.Lock(), None
    """,
    "ticker.py": """
        import threading
        thread = threading.Thread(target=int)
        seen = thread.start(), thread.join()
    """,
}
TORCH_LIBRARIES = {
    "torch_seeder.py": """
        import torch
        torch.manual_seed(3)
        seen = torch.rand(1).item()
    """,
    "torch_setter.py": """
        import torch
        seen = torch.get_default_dtype(), torch.get_num_threads()
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
    """,
    "torch_patcher.py": """
        import torch
        torch.ones, seen = torch.zeros, torch.ones(1).item()
    """,
    "before_torch.py": """
        import os, sys
        seen = "torch" in sys.modules
        os.environ["OMP_NUM_THREADS"] = "1"
    """,
}
# The user's, beside the script.
OWN = {
    "own.py": """
        import os
        print("own is loading")
        os.environ["THIRD"] = "own's, in attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"]
    """,
    "only_imports.py": "import writer\nfrom binder import seen",
    "patches.py": """
        import base
        base.scale = lambda: 5
        from binder import seen
    """,
    "vendored/reader.py": "seen = 'the vendored reader'",
}
SETTINGS = {
    "literal": "os.environ['$name'] = 'literal'",
    "default": "os.environ.setdefault('$name', 'default')",
    "joined": "os.environ['$name'] = os.path.join('cache', str(os.cpu_count()))",
    "removed": "os.environ.pop('$name', None)",
    "by attempt": "os.environ['$name'] = f'attempt {attempt}'",
    "at a restart": """
        if attempt:
            os.environ['$name'] = 'restarted'
    """,
    "in a loop": """
        for name, value in {'$name': str(attempt)}.items():
            os.environ[name] = value
    """,
    "in a function": """
        def configure(value):
            os.environ.update($name=value)
        configure(f'given {attempt}')
    """,
}
DEEDS = {
    "print": "print('before an import')",
    "append": "open(os.environ['SM_MODEL_DIR'] + '/ran', 'ab', buffering=0).write(b'once, ')",
    "atexit": "atexit.register(print, 'the script is leaving')",
    "basicConfig": "logging.basicConfig(format='the script: %(message)s')",
    "filter": "warnings.simplefilter('ignore')",
    "seed": "random.seed(1); seeded = True",
    "patch": "import base; base.scale = lambda: 2",
    "start method": """
        import multiprocessing
        print(multiprocessing.get_start_method(allow_none=True))
    """,
    "dictConfig": "logging.config.dictConfig({'version': 1})",
    "level": "logging.getLogger('plot').setLevel(logging.INFO)",
    "blocked": "sys.modules.setdefault('dice', None)",
    "handler": "signal.signal(signal.SIGUSR2, print)",
    "own module": "import own",
    "vendored": "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'vendored'))",
    "chdir": "os.chdir('/usr')",
    "tee": """
        class Tee:
            write, flush = sys.stdout.write, sys.stdout.flush
        sys.stdout = Tee()
    """,
}
TORCH_DEEDS = {
    "threads": "os.environ['OMP_NUM_THREADS'] = '1'",
    "threads by attempt": "os.environ['OMP_NUM_THREADS'] = str(2 - attempt)",
    "torch's seed": "import torch; torch.manual_seed(attempt)",
}
IMPORTS = {
    "plot": "import plot\nprint(plot.use())\n"
    "from plot import pyplot\nprint(pyplot.seen)\n"
    "print(logging.getLogger('plot').level, logging.getLogger('plot').disabled)",
    "dice": "if sys.modules.get('dice', True):\n    import dice",
}
_HEAD = """
import atexit, logging.config, os, random, signal, sys, time, warnings
attempt, seeded = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), False
print({name: getattr(sys.modules[name], "seen", "") for name in $modules if name in sys.modules})
"""
_TORCH_STATE = """
import torch
print(torch.get_num_threads(), torch.ones(1), torch.are_deterministic_algorithms_enabled())
print(torch.initial_seed() < 4 and torch.rand(1).item())
"""
# The first attempt ends here, when it is told to.
_TAIL = """
logging.getLogger("script").warning("a record")
print([os.environ.get(name) for name in ("FIRST", "SECOND", "THIRD")])
print((seeded or "seeder" in sys.modules) and random.random(), signal.getsignal(signal.SIGUSR2))
while not attempt:
    os._exit(9) if os.path.exists(os.environ["CRASH"]) else time.sleep(0.02)
"""


@dataclass(frozen=True)
class Beginning:
    parts: tuple[str, ...]
    # Its first line is a comment, for plain Python to get the preloads there.
    text: str
    preload: tuple[str, ...]


def beginning(seed, *, with_torch):
    draw = random.Random(f"beginning {seed}")
    files = LIBRARIES | (TORCH_LIBRARIES if with_torch else {})
    modules = sorted({name.removesuffix(".py").partition("/")[0] for name in files})
    likely = [name for name in modules if "torch" in name] * 2 + modules
    # A warning would name the line that imports `talker`, and a preload has none.
    preload = draw.sample([name for name in likely if name != "talker"], draw.choice((0, 0, 0, 2)))
    opening = draw.sample([*likely, "own", "only_imports", "patches"], draw.randrange(7))
    if with_torch and draw.random() < 0.7:
        opening.insert(draw.choice((0, 0, draw.randint(0, len(opening)))), "torch")
    forms = [
        f"from {name} import seen" if name in ("lazy", "binder") else f"import {name}"
        for name in opening
    ]
    parts = [(f"opening {name}", form) for name, form in zip(opening, forms, strict=True)]
    parts.append(("head", _HEAD.replace("$modules", repr([m for m in modules if m != "lazy"]))))
    for module in draw.sample(likely, 4):
        tables = [SETTINGS, DEEDS, TORCH_DEEDS if with_torch else DEEDS]
        for table in draw.choices(tables, (3, 5, 2), k=draw.randrange(3)):
            name, text = draw.choice(list(table.items()))
            parts.append((name, text.replace("$name", draw.choice(("FIRST", "SECOND", "THIRD")))))
        text = IMPORTS.get(module, f"import {module}\nprint({module}.seen)")
        if when := draw.choices(("", "attempt", "not attempt"), (8, 1, 1))[0]:
            text = f"if {when}:\n{textwrap.indent(text, '    ')}"
        parts.append((f"{module} if {when}" if when else module, text))
    text = "\n".join(textwrap.dedent(text).strip() for _, text in parts)
    names = (*(f"preload {name}" for name in preload), *(name for name, _ in parts))
    return Beginning(names, f"#\n{text}{_TORCH_STATE * with_torch}{_TAIL}", tuple(preload))
