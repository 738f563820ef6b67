"""`python start.py MODULE [ARGUMENTS]` calls the `main` of one of our modules.

We do not use `python -m`, which imports from the working directory, as that may be the user's code
folder. It would also miss an unpacked bundle, or find the image's own trainlaunch instead.
"""

import os
import sys


def command(module: str) -> tuple[str, ...]:
    return sys.executable, __file__, module


if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [os.path.dirname(here), *(entry for entry in sys.path if entry != here)]
    __import__("trainlaunch")
    del sys.path[0]
    __import__(sys.argv.pop(1), fromlist=["main"]).main()
