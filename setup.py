import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class FreshBuild(build_py):
    """setuptools reuses build/, so a module that has been removed would stay in every wheel."""

    def run(self):
        shutil.rmtree(Path(self.build_lib, "trainlaunch"), ignore_errors=True)
        super().run()
        # It belongs beside the package, where no setting of setuptools can put a file.
        shutil.copy("src/trainlaunch.pth", self.build_lib)


setup(cmdclass={"build_py": FreshBuild})
