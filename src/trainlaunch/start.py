"""`python start.py MODULE [ARGUMENTS]` calls the `main` of one of our modules.

`python -m` would import from the working directory, which may be the user's code folder. And it
would miss an unpacked bundle, or find the image's own trainlaunch in its place.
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
