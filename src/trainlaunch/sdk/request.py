"""Checks a training request, and works out what `attach` adds to it.

Requests are spelled as in SageMaker's API, and each SDK's module translates to and from that. It
also sets `HasScript`, as the SDKs name the script late. A request that would fail, or lose
something of the user's, is refused before it is paid for.
"""

import json
import logging
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.job import attached
from trainlaunch.job.config import decode_hyperparameters
from trainlaunch.job.documents import decode_value
from trainlaunch.job.settings import (
    HYPERPARAMETER_PREFIX,
    VARIABLE_PREFIX,
    arguments,
    parse_setting,
    read_settings,
    variable_warnings,
)
from trainlaunch.sdk.images import check_image

Request = Mapping[str, Any]

ENTRYPOINT = {"ContainerEntrypoint": attached.ENTRYPOINT, "ContainerArguments": ("train",)}
METRICS = {
    "trainlaunch:steps": r"Trained (\d+) steps? so far",
    "trainlaunch:step_seconds": r"lately at ([0-9.]+) s a step",
    "trainlaunch:input_percent": r"with (\d+)% waiting for input",
    "trainlaunch:training_percent": r"spent (\d+)% of its time training",
}
_MOST_METRICS, _MOST_TUNED_METRICS = 40, 20

log = logging.getLogger("trainlaunch")

_MOST_CHANNELS, _MOST_HYPERPARAMETERS = 20, 100
_MOST_TUNED_VARIABLES, _LONGEST_VARIABLE = 48, 512
_COUNT = "processes_per_host"
_NAME_A_SCRIPT = (
    *("sagemaker_program", f"{HYPERPARAMETER_PREFIX}module"),
    *("SAGEMAKER_PROGRAM", f"{VARIABLE_PREFIX}MODULE"),
)
_COUNT_VARIABLE = VARIABLE_PREFIX + _COUNT.upper()


def specification(request: Request) -> Mapping[str, Any]:
    return request.get("AlgorithmSpecification") or {}


def users_channels(request: Request) -> list[Any]:
    """Return the request's channels, without the one that an earlier `attach` has added."""
    channels = request.get("InputDataConfig") or ()
    entrypoint = specification(request).get("ContainerEntrypoint") or ()
    ours = attached.CHANNEL if tuple(entrypoint) == attached.ENTRYPOINT else None
    return [channel for channel in channels if channel.get("ChannelName") != ours]


def as_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check the settings, and encode them as text, which every client sends unchanged."""
    encoded = {}
    for name, value in settings.items():
        # Split the text now, or an argument such as "1.10" would be read as a JSON number.
        if name.endswith("args") and isinstance(value, str):
            with suppress(ValueError):
                value = arguments(value)
        if is_deferred := _is_pipeline_variable(value):
            text = value.to_string()
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
        try:
            parse_setting(name, None if is_deferred else decode_value(name, text), "attach()")
        except JobError as error:
            raise ValueError(str(error)) from None
        encoded[HYPERPARAMETER_PREFIX + name] = text
    return encoded


def tuned_settings(ranges: Mapping[Any, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield each value, or each end of a range, that a tuner may give to a setting."""
    for name, choices in (ranges or {}).items():
        if isinstance(name, str) and name.startswith(HYPERPARAMETER_PREFIX):
            for value in getattr(choices, "values", None) or (choices.min_value, choices.max_value):
                yield {name: value if _is_pipeline_variable(value) else str(value)}


def changes(request: Request, uri: str) -> dict[str, Any]:
    """Return the parts of the request that change, given the URI of the bundle's channel.

    They are new objects, since users often share parts among requests.
    """
    algorithm = specification(request)
    return {
        "AlgorithmSpecification": {
            **algorithm,
            **{name: list(words) for name, words in ENTRYPOINT.items()},
            "MetricDefinitions": [*algorithm.get("MetricDefinitions", ()), *our_metrics(request)],
        },
        "InputDataConfig": [*users_channels(request), our_channel(request, uri)],
    }


def our_channel(request: Request, uri: str) -> dict[str, Any]:
    source: dict[str, Any] = {
        "S3DataType": "S3Prefix",
        "S3Uri": uri,
        "S3DataDistributionType": "FullyReplicated",
    }
    # SageMaker refuses a job in which only some channels name their instance groups.
    sources = (c.get("DataSource", {}).get("S3DataSource", {}) for c in users_channels(request))
    if any(other.get("InstanceGroupNames") for other in sources):
        groups = request["ResourceConfig"].get("InstanceGroups") or ()
        source["InstanceGroupNames"] = [group["InstanceGroupName"] for group in groups]
    return {
        "ChannelName": attached.CHANNEL,
        "DataSource": {"S3DataSource": source},
        "InputMode": "File",  # The job's own mode may be Pipe.
    }


def our_metrics(request: Request, *, tuned: bool = False) -> list[dict[str, str]]:
    """Return those of our metrics that the request lacks and has room for."""
    given = specification(request).get("MetricDefinitions") or ()
    taken = [word for metric in given for word in metric.values() if isinstance(word, str)]
    wanted = [
        {"Name": name, "Regex": pattern}
        for name, pattern in METRICS.items()
        if name not in taken and pattern not in taken
    ]
    limit = _MOST_TUNED_METRICS if tuned else _MOST_METRICS
    room = max(limit - len(given), 0)
    if left_out := [metric["Name"] for metric in wanted[room:]]:
        warnings.warn(
            f"The job may have {limit} metrics, so it goes without {', '.join(left_out)}.",
            stacklevel=1,
        )
    return wanted[:room]


def for_tuning(
    request: Request, settings: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a tuning job's static hyperparameters and its variables.

    `settings` are the hyperparameters that `attach` has added. They become variables, because a
    warm start must have as many hyperparameters as its parents.
    """
    static, environment = dict(request["HyperParameters"] or {}), request.get("Environment") or {}
    if attached.HOOK_VARIABLE in environment:
        raise ValueError(
            f"A tuning job cannot name an entrypoint, so trainlaunch starts through the variable "
            f"{attached.HOOK_VARIABLE}, which this job sets too. Take it out of the job's "
            "environment, and source that file in a shell script of your own."
        )
    environment = {**environment, attached.HOOK_VARIABLE: attached.HOOK_PATH}
    for name in sorted(static.keys() & settings):
        text = static[name]
        if isinstance(text, str):
            value = decode_value(name, text)
            text = value if isinstance(value, str) else json.dumps(value)
        if not isinstance(text, str) or len(text) <= _LONGEST_VARIABLE:
            environment[VARIABLE_PREFIX + name.removeprefix(HYPERPARAMETER_PREFIX).upper()] = text
            del static[name]
    if (count := len(environment)) > _MOST_TUNED_VARIABLES:
        raise ValueError(
            f"With the settings and {attached.HOOK_VARIABLE}, the tuning job has {count} "
            f"variables, and SageMaker allows {_MOST_TUNED_VARIABLES}. Set some in the script."
        )
    return static, environment


def check(request: Request, ranks: int | None = None) -> None:
    """Raise ValueError if trainlaunch cannot run the request.

    `ranks` is the number of ranks on each host, if the client passes one outside the request.
    """
    _check_entrypoint(specification(request))
    given = {*(request.get("HyperParameters") or ()), *(request.get("Environment") or ())}
    has_script = request.get("HasScript") or not given.isdisjoint(_NAME_A_SCRIPT)
    image = specification(request).get("TrainingImage")
    check_image(image, request.get("RoleArn"), has_script=bool(has_script))
    names = [channel.get("ChannelName") for channel in users_channels(request)]
    if attached.CHANNEL in (str(name).lower() for name in names):
        raise ValueError(f"attach needs the channel name {attached.CHANNEL!r}. Rename yours.")
    if len(names) >= _MOST_CHANNELS:
        raise ValueError(
            f"attach needs a channel, and the job has all {_MOST_CHANNELS} that SageMaker allows. "
            "Put two of them under one prefix, or bake trainlaunch into the image."
        )
    if (count := len(request.get("HyperParameters") or ())) > _MOST_HYPERPARAMETERS:
        raise ValueError(
            f"With the settings, the job has {count} hyperparameters, and SageMaker allows "
            f"{_MOST_HYPERPARAMETERS}. Give settings as {VARIABLE_PREFIX}* in its environment."
        )
    try:
        _check_settings(request, ranks)
    except JobError as error:
        raise ValueError(str(error)) from None


def _is_pipeline_variable(value: object) -> bool:
    """True if the value will not be known until a pipeline runs."""
    return any(kind.__name__ == "PipelineVariable" for kind in type(value).__mro__)


def _check_entrypoint(algorithm: Mapping[str, Any]) -> None:
    if algorithm.get("AlgorithmName"):
        raise ValueError(
            "An algorithm resource has an entrypoint that cannot be replaced. Give an image."
        )
    entrypoint = tuple(algorithm.get("ContainerEntrypoint") or ())
    arguments = tuple(algorithm.get("ContainerArguments") or ())
    if entrypoint not in ((), attached.ENTRYPOINT) or arguments not in ((), ("train",)):
        raise ValueError(
            "trainlaunch must be the entrypoint for the stop signal to arrive, and the job has its "
            f"own: {shlex.join(map(str, (*entrypoint, *arguments)))}. Take out the container's "
            "entrypoint and arguments. Put that command in a shell script beside your code, and "
            "make the script the entry point (sagemaker_program)."
        )


def _check_settings(request: Request, ranks: int | None) -> None:
    given, environ = (_known(request.get(key) or {}) for key in ("HyperParameters", "Environment"))
    hyperparameters = decode_hyperparameters(given)
    settings = read_settings(hyperparameters, environ)
    for text in variable_warnings(environ):
        _warn_once(text)
    count = (
        settings.processes_per_host
        or hyperparameters.get("sagemaker_mpi_num_of_processes_per_host")
        or ranks
    )
    is_set = HYPERPARAMETER_PREFIX + _COUNT in (request.get("HyperParameters") or ())
    if not count or (is_set and HYPERPARAMETER_PREFIX + _COUNT not in given):
        return
    shapes = _shapes(request, hyperparameters.get("sagemaker_distribution_instance_groups"))
    for instance_type, several_hosts in shapes:
        insists = _COUNT_VARIABLE in environ and not is_set
        _check_ranks(count, instance_type, several_hosts, environ, insists=insists)


@cache
def _warn_once(text: str) -> None:
    """Warn once, though a job is checked when attached, when sent, and for each tuned value."""
    log.warning("%s", text)


def _known(given: Mapping[str, Any]) -> dict[str, str]:
    """Leave out pipeline variables, whose values cannot be checked yet."""
    return {name: value for name, value in given.items() if isinstance(value, str)}


def _shapes(request: Request, distributed: list[str] | None) -> list[tuple[str, bool]]:
    """List each instance type that ranks may run on, and whether the job then has several hosts."""
    resources = request.get("ResourceConfig") or {}
    groups = [
        group
        for group in resources.get("InstanceGroups") or ()
        if not distributed or group["InstanceGroupName"] in distributed
    ]
    # SageMaker or the tuner will choose one of these.
    choices = [*resources.get("InstancePreferences", ()), *resources.get("InstanceConfigs", ())]
    shapes = []
    for shape in (resources, *groups, *choices):
        hosts = shape.get("InstanceCount", resources.get("InstanceCount"))
        if isinstance(instance_type := shape.get("InstanceType"), str):
            shapes.append((instance_type, len(groups) > 1 or (type(hosts) is int and hosts > 1)))
    return shapes


def _check_ranks(
    count: int, instance_type: str, several: bool, environ: Mapping[str, str], *, insists: bool
) -> None:
    """Refuse a count that does not fit the devices.

    Some counts work with the right script or image. The user `insists` on one by giving it as a
    variable.
    """
    devices = usable_devices(instance_type, None, environ)
    fitting = devices.fitting_counts(several_hosts=several)
    remedy = f"Set {_COUNT} to " + (
        " or ".join(map(str, fitting)) or f"at most {devices.gpus or devices.neuron_cores}"
    )
    if 0 < devices.neuron_cores < count:
        raise JobError(
            f"{count} ranks a host do not fit the {devices.neuron_cores} NeuronCores of "
            f"{instance_type}. {remedy}."
        )
    if 0 < devices.gpus < count:
        problem = f"would share the {devices.gpus} GPU(s) of {instance_type}, which NCCL refuses"
        unless = "the script uses Gloo"
    elif fitting and count not in fitting:
        hosts = "several hosts" if several else "one host"
        problem = f"are not supported by Neuron's collectives on {hosts} of {instance_type}"
        unless = "the image has native TorchNeuron"
    else:
        return
    if not insists:
        raise JobError(
            f"{count} ranks a host {problem}. {remedy}. If {unless}, you can instead give the "
            f"count as {_COUNT_VARIABLE} in the job's environment."
        )
