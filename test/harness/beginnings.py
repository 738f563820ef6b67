"""Composes the top of a script from imports, and from what scripts do before them."""

import random
import textwrap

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
}
# The user's, beside the script.
OWN = {
    "own.py": """
        import os
        print("own is loading")
        os.environ["THIRD"] = "own's, in attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"]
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
# Nothing in the source shows this.
UNSEEN = {"unseen": 'exec(\'os.environ["FIRST"] = f"unseen {attempt}"\')'}
DEEDS = {
    "print": "print('before an import')",
    "append": "open(os.environ['SM_MODEL_DIR'] + '/ran', 'ab', buffering=0).write(b'once, ')",
    "atexit": "atexit.register(print, 'the script is leaving')",
    "basicConfig": "logging.basicConfig(format='the script: %(message)s')",
    "filter": "warnings.simplefilter('ignore')",
    "seed": "getattr(random, 'se' + 'ed')(1); seeded = True",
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
THREADS = {
    "threads": "os.environ['OMP_NUM_THREADS'] = '1'",
    "threads by attempt": "os.environ['OMP_NUM_THREADS'] = str(2 - attempt)",
}
IMPORTS = {
    "plot": "import plot\nprint(plot.use())\n"
    f"{UNSEEN['unseen']}\nfrom plot import pyplot\nprint(pyplot.seen)\n"
    "print(logging.getLogger('plot').level, logging.getLogger('plot').disabled)",
    "dice": "if sys.modules.get('dice', True):\n    import dice",
}
_HEAD = """\
import atexit, logging.config, os, random, signal, sys, time, warnings
attempt, seeded = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), False
"""
# The first attempt ends here, when it is told to.
_TAIL = """
logging.getLogger("script").warning("a record")
print([os.environ.get(name) for name in ("FIRST", "SECOND", "THIRD")], seeded and random.random())
print(signal.getsignal(signal.SIGUSR2), [m for m in ("reader", "talker") if m in sys.modules])
while not attempt:
    os._exit(9) if os.path.exists(os.environ["CRASH"]) else time.sleep(0.02)
"""


def beginning(seed, *, with_torch):
    """The names of its parts, and its text."""
    draw = random.Random(f"beginning {seed}")
    modules = sorted({name.removesuffix(".py").partition("/")[0] for name in LIBRARIES})
    parts = []
    for module in draw.sample(modules, 5):
        tables = draw.choices([SETTINGS, DEEDS, UNSEEN], (5, 4, 1), k=draw.randrange(3))
        for name, text in (draw.choice(list(table.items())) for table in tables):
            parts.append((name, text.replace("$name", draw.choice(("FIRST", "SECOND", "THIRD")))))
        text = IMPORTS.get(module, f"import {module}\nprint({module}.seen)")
        if when := draw.choices(("", "attempt", "not attempt"), (8, 1, 1))[0]:
            text = f"if {when}:\n{textwrap.indent(text, '    ')}"
        parts.append((f"{module} if {when}" if when else module, text))
    if with_torch:
        at = draw.randrange(len(parts))
        torch = ("torch", "import torch\nprint(torch.get_num_threads())")
        parts[at:at] = [*draw.sample(list(THREADS.items()), draw.randrange(2)), torch]
    text = "\n".join(textwrap.dedent(text).strip() for _, text in parts)
    return tuple(name for name, _ in parts), _HEAD + text + _TAIL
