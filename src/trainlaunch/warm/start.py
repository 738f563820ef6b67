"""`python start.py MODULE` runs a standby.

`python -m` would import from the working directory, which may be the user's code folder.
"""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    __import__(f"trainlaunch.warm.{sys.argv[1]}", fromlist=["main"]).main()
