"""Reads the job in `/opt/ml`, whichever client has submitted it."""

import os
from dataclasses import replace

from trainlaunch.hardware.machine import discover_machine
from trainlaunch.job import attached, aws_image, model_trainer
from trainlaunch.job.config import read_config
from trainlaunch.job.job import Job, build_job
from trainlaunch.job.paths import Paths
from trainlaunch.job.secrets import Redactor
from trainlaunch.startup import is_bundled


def read_job(paths: Paths, redact: Redactor) -> Job:
    """Read the job. `redact` learns each secret before an error could quote it."""
    if os.environ.get(attached.HOOK_VARIABLE) == attached.HOOK_PATH:
        del os.environ[attached.HOOK_VARIABLE]
    environ = dict(os.environ)
    redact.learn(environ)
    own = attached.without_our_channel(read_config(paths.config), paths)
    config = model_trainer.with_model_trainer(own, paths, environ)
    redact.learn(config.hyperparameters)
    for_drivers = model_trainer.replaces_drivers(own, paths)
    # ModelTrainer's drivers bypass the image's entrypoint and its toolkit.
    for_toolkit = is_bundled() and not for_drivers
    if for_toolkit:
        environ |= aws_image.aws_variables(config, environ)
    job = build_job(config, paths, environ, discover_machine(environ))
    job = replace(job, replaces_shell=is_bundled())
    if for_drivers:
        job = model_trainer.as_under_drivers(job, own)
    elif for_toolkit:
        job = aws_image.as_by_images_toolkit(job)
    for source in (
        job.hyperparameters,
        job.platform,
        job.arguments,
        job.command,
        job.settings.restart_args,
    ):
        redact.learn(source)
    return job
