"""Device probes, against stand-in programs and folders."""

import json

import pytest
from harness.cluster import write_files
from harness.gpus import IDLE, MIG, StandInGpus

from trainlaunch.hardware.gpus import missing_kernels
from trainlaunch.hardware.machine import discover_machine, parse_neuron_ls
from trainlaunch.hardware.memory import oom_kills

TRN1 = {"neuron_device": 0, "nc_count": 2, "connected_to": None, "numa_node": "-1"}
TRN2 = {"neuron_device": 0, "nc_count": 4, "logical_neuroncore_config": 2, "neuroncore_ids": [0]}


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ([TRN1], (2, None)),
        ([{"nc_count": 2, "neuron_processes": [{"pid": 1}]}] * 16, (32, None)),
        ([TRN2] * 16, (64, 2)),
        ({"instance_info": {}, "devices": [TRN2]}, (4, 2)),
        ([], (0, None)),
        ({"error": "no driver"}, (0, None)),
        ([3], (0, None)),
        (None, (0, None)),
    ],
)
def test_every_shape_of_neuron_ls(listing, expected):
    assert parse_neuron_ls(json.dumps(listing)) == expected


@pytest.mark.parametrize(("text", "version"), [(b"\0aws-ofi-nccl 1.7.4-aws\0", (1, 7)), (b"?", ())])
def test_gpus_efa_and_its_plugin_are_found(tmp_path, text, version):
    gpus = StandInGpus(tmp_path / "driver", MIG, IDLE)
    write_files(tmp_path, {"opt/amazon/ofi-nccl/lib64/libnccl-net-ofi.so": text})
    for device, driver in (("rdmap0", "efa"), ("mlx5_0", "mlx5_core")):
        folder = tmp_path / "sys/class/infiniband" / device / "device"
        folder.mkdir(parents=True)
        (tmp_path / driver).mkdir()
        (folder / "driver").symlink_to(tmp_path / driver)
    machine = discover_machine(gpus.environ, tmp_path)
    assert (machine.gpus, machine.efa, machine.efa_plugin) == (2, 1, version)


@pytest.mark.parametrize(
    ("capability", "built_for", "missing"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120", True),
        ((7, 0), "sm_50 sm_70 sm_90", False),
        ((8, 9), "sm_80 sm_86", False),
        ((9, 0), "sm_90a", False),
        ((10, 0), "sm_80 sm_90", True),
        ((10, 0), "sm_80 compute_90", False),
        ((10, 3), "sm_100f sm_120", False),
        ((9, 4), "gfx942", False),
    ],
)
def test_a_gpu_has_kernels_of_its_generation_or_from_ptx(capability, built_for, missing):
    assert bool(missing_kernels("GPU", capability, built_for.split())) == missing


def test_tools_that_fail_mean_no_devices(tmp_path):
    write_files(tmp_path, {"libnvidia-ml.so.1": "", "neuron-ls": "#!/gone"})
    machine = discover_machine({"PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}, tmp_path)
    assert (machine.gpus, machine.neuron_cores) == (0, 0)


@pytest.mark.parametrize(
    ("cgroup", "file", "expected"),
    [
        ("0::/", "memory.events", 3),
        ("0::/job/a", "job/a/memory.events", 3),
        ("4:memory:/docker/abc\n0::/", "memory/memory.oom_control", 3),
        ("4:memory:/job", "memory/job/memory.oom_control", 3),
        ("0::/", "cpu.stat", None),
    ],
)
def test_oom_kills_in_cgroup_v1_and_v2(tmp_path, cgroup, file, expected):
    counters = "oom_kill_disable 0\noom 5\noom_kill 3\noom_group_kill 0\n"
    write_files(tmp_path, {"proc/self/cgroup": cgroup, f"sys/fs/cgroup/{file}": counters})
    assert oom_kills(tmp_path) == expected
