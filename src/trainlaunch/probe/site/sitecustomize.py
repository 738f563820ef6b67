"""Starts the bootstrap hook, and then hands over to the image's own `sitecustomize`.

Python imports this file at start-up when PYTHONPATH or `trainlaunch.pth` puts its folder on the
path. A shell entry point may start any Python, so the file keeps to the oldest syntax.
"""

import os
import sys

# The probe's folder is imported under this name, as this Python may not have trainlaunch itself.
_PACKAGE = "_trainlaunch"
_OLDEST = (3, 9)


def _start():  # type: () -> None
    here = os.path.dirname(__file__)
    # `trainlaunch.pth` adds the folder with a slash at its end, and PYTHONPATH adds it without one.
    has_pth = here + "/" in sys.path
    sys.path[:] = [entry for entry in sys.path if entry not in (here, here + "/")]
    if tuple(sys.version_info[:2]) < _OLDEST:
        return
    # A runner may name a file that fits a library, such as torch_xla, to the job.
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
# If the image has no `sitecustomize`, this raises the ImportError that `site` expects.
__import__("sitecustomize")
