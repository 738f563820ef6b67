"""A ModelTrainer's job on several instance groups."""

import json

import pytest
from harness.cluster import write_files

SCRIPT = "import marks, os; marks.mark('world', [marks.HOST, int(os.environ['WORLD_SIZE'])])"


@pytest.mark.parametrize(
    ("runner", "distributed", "hosts"),
    [
        ("torchrun", {"smp": None}, ["algo-1", "algo-2", "algo-2"]),
        ("mpi", {"mpi_additional_options": None}, ["algo-1", "algo-2"]),
    ],
)
def test_two_unequal_groups_are_one_world(cluster, runner, distributed, hosts):
    types = {"algo-2": "ml.m5.xlarge", "algo-1": "ml.c5.xlarge"}
    groups = [
        {"instance_group_name": kind, "instance_type": kind, "hosts": [host]}
        for host, kind in types.items()
    ]
    job = cluster.prepare(
        SCRIPT,
        hosts=2,
        runner=runner,
        resources=lambda host: {"instance_groups": groups, "current_group_name": types[host]},
    )
    files = {"sourcecode.json": {"entry_script": "train.py"}, "distributed.json": distributed}
    for host in job.hosts:
        host.write_config("hyperparameters.json", {})
        drivers = host.base / "input/data/sm_drivers"
        write_files(drivers, {name: json.dumps(content) for name, content in files.items()})
    if runner == "torchrun":  # As with two GPUs.
        job[1].env["TRAINLAUNCH_PROCESSES_PER_HOST"] = "2"
    found = job.start().expect(0).marks("world")
    assert found == {rank: [host, len(hosts)] for rank, host in enumerate(hosts)}
