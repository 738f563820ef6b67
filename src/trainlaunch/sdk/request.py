"""What a request gains, in the API's spelling. Each client's adapter translates to and from it."""

import warnings
from collections.abc import Mapping
from typing import Any

from trainlaunch.job import attached

Request = Mapping[str, Any]

ENTRYPOINT = {"ContainerEntrypoint": attached.ENTRYPOINT, "ContainerArguments": ("train",)}
METRICS = {
    "trainlaunch:steps": r"Trained (\d+) steps? so far",
    "trainlaunch:step_seconds": r"lately at ([0-9.]+) s a step",
    "trainlaunch:input_percent": r"with (\d+)% waiting for input",
    "trainlaunch:training_percent": r"spent (\d+)% of its time training",
}
_MOST_METRICS, _MOST_TUNED_METRICS = 40, 20


def specification(request: Request) -> Mapping[str, Any]:
    return request.get("AlgorithmSpecification") or {}


def users_channels(request: Request) -> list[Any]:
    """Without ours, which a request has if it has been attached before."""
    channels = request.get("InputDataConfig") or ()
    entrypoint = specification(request).get("ContainerEntrypoint") or ()
    ours = attached.CHANNEL if tuple(entrypoint) == attached.ENTRYPOINT else None
    return [channel for channel in channels if channel.get("ChannelName") != ours]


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
    """Those that the request lacks, and has room for."""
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


def tuning_environment(request: Request) -> dict[str, Any]:
    environment = request.get("Environment") or {}
    if attached.HOOK_VARIABLE in environment:
        raise ValueError(
            f"A tuning job cannot name an entrypoint, so trainlaunch starts through the variable "
            f"{attached.HOOK_VARIABLE}, which this job sets too. Take it out of the job's "
            "environment, and source that file in a shell script of your own."
        )
    return {**environment, attached.HOOK_VARIABLE: attached.HOOK_PATH}
