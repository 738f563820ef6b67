"""Builds the committed Dockerfiles with the committed script, on a base made here."""

import hashlib
import os
import subprocess

from containers import ROOT

# As PID 1, bash passes no signal on to a command that is not its last.
_WRAPPER = """
source /usr/local/bin/hf_optimizations.sh
"$@"
exit
"""


def import_base(engine, *folders):
    recipes = "".join(folder.with_suffix(".recipe").read_text() for folder in folders)
    tag = f"trainlaunch-test:base-{hashlib.sha256(recipes.encode()).hexdigest()[:12]}"
    if not engine.docker("images", "--quiet", tag):
        sources = [word for folder in folders for word in ("-C", folder, *os.listdir(folder))]
        with subprocess.Popen(["tar", "--create", *sources], stdout=subprocess.PIPE) as tar:
            path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            # Byte-compiling all of torch takes longer than compiling what the tests import.
            changes = ("--change", path, "--change", "ENV PIP_COMPILE=0")
            engine.docker("import", *changes, "-", tag, stdin=tar.stdout)
        assert tar.returncode == 0
    return tag


def like_aws(engine, image, folder):
    """A stand-in for AWS's image: its toolkit under a bash script, and nothing of ours."""
    folder.mkdir()
    (folder / "start_with_right_hostname.sh").write_text(_WRAPPER)
    (folder / "hf_optimizations.sh").write_text("export TOKENIZERS_PARALLELISM=false")
    lines = (
        "RUN pip uninstall --yes trainlaunch backports.tarfile nvidia-ml-py pyyaml tomli tqdm"
        " && pip install sagemaker-pytorch-training",
        "COPY *.sh /usr/local/bin/",
        "ENV SAGEMAKER_TRAINING_MODULE=sagemaker_pytorch_container.training:main",
        "ENV PYTHONDONTWRITEBYTECODE=1",
        'ENTRYPOINT ["bash", "-m", "start_with_right_hostname.sh"]',
    )
    return engine.derive(image, "trainlaunch-test:aws", *lines, context=folder)


def build(engine, kind, stage=None, **arguments):
    tag = f"trainlaunch-test:{stage or kind}"
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    options += ["--target", stage] if stage else []
    engine.run(ROOT / "scripts/build-image", kind, "--tag", tag, *options)
    return tag
