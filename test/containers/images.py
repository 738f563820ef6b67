"""Builds the committed Dockerfiles with the committed script, on a base made here."""

import hashlib
import os
import subprocess

from containers import ROOT


def import_base(engine, *folders):
    recipes = "".join(folder.with_suffix(".recipe").read_text() for folder in folders)
    tag = f"trainlaunch-test:base-{hashlib.sha256(recipes.encode()).hexdigest()[:12]}"
    if not engine.docker("images", "--quiet", tag):
        sources = [word for folder in folders for word in ("-C", folder, *os.listdir(folder))]
        with subprocess.Popen(["tar", "--create", *sources], stdout=subprocess.PIPE) as tar:
            path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            engine.docker("import", "--change", path, "-", tag, stdin=tar.stdout)
        assert tar.returncode == 0
    return tag


def build(engine, kind, stage=None, **arguments):
    tag = f"trainlaunch-test:{stage or kind}"
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    options += ["--target", stage] if stage else []
    engine.run(ROOT / "scripts/build-image", kind, "--tag", tag, *options)
    return tag
