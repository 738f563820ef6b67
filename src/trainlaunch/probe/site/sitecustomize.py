"""Python imports this at start-up when its folder is on the path: by PYTHONPATH, or by
`trainlaunch.pth`. It starts the bootstrap hook, takes itself off the path, and hands over to the image's own
`sitecustomize`.

A shell entry point may start any Python, so this file keeps to the oldest syntax.
"""

import os
import sys

# The parent folder is imported under this name, as that Python may not have trainlaunch itself.
_PACKAGE = "_trainlaunch"
_OLDEST = (3, 9)


def _start():  # type: () -> None
    here = os.path.dirname(__file__)
    # With the slash, it is the entry of `trainlaunch.pth`.
    has_pth = here + "/" in sys.path
    sys.path[:] = [entry for entry in sys.path if entry not in (here, here + "/")]
    if tuple(sys.version_info[:2]) < _OLDEST:
        return
    # A file of the runner's, which fits a library to the job.
    adapter = os.environ.pop("_TRAINLAUNCH_ADAPTER", "")
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(here)]
    if adapter:
        package.__path__.append(os.path.dirname(adapter))
        name = os.path.basename(adapter)[: -len(".py")]
        __import__(_PACKAGE, fromlist=[name, "import_hook"])
        getattr(package, name).attach(package.import_hook.after_import)
    if "_trainlaunch_probe" in os.environ:
        __import__(_PACKAGE, fromlist=["bootstrap"]).bootstrap.start(has_pth=has_pth)


try:
    _start()
except Exception as error:
    sys.stderr.write("trainlaunch: failures will be explained in less detail: ")
    sys.stderr.write(repr(error) + "\n")

# Python 2 would empty this module as soon as nothing refers to it.
_this = sys.modules.pop("sitecustomize")
# Where there is no other, `site` expects the ImportError.
__import__("sitecustomize")
