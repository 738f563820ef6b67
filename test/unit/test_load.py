"""Reading the devices, against stand-ins for NVML's library, nvidia-smi and neuron-monitor."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import needs
from harness.cluster import write_files
from harness.waiting import wait_until

from trainlaunch.hardware import load
from trainlaunch.hardware.load import Gauge, Load
from trainlaunch.hardware.machine import Machine

# With the signatures and structs of nvml.h. GPU 0 works, 1 waits in NCCL, 2 is idle, 3 is in MIG.
NVML = r"""
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { Rates rates; unsigned long long gib; const char *uuid; } Device;
static Device devices[] = {
    {{97, 40}, 70, "GPU-aa11"}, {{100, 0}, 5, "GPU-aa22"}, {{0, 0}, 0, "GPU-bb33"},
    {{0, 0}, 1, "GPU-cc44"}};
static int ready;
int nvmlInit_v2(void) {
    if (getenv("HANG")) fclose(fopen(getenv("HANG"), "w")), pause();
    if (getenv("CRASH")) raise(SIGKILL);
    return getenv("NO_DRIVER") ? 9 : !(ready = 1);
}
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = getenv("MIG") ? 4 : 3; return !ready; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, Device **device) {
    *device = devices + n;
    if (getenv("OFF_THE_BUS") && n == 1) return 999;
    return getenv("LOST") && n == 1 ? 15 : 0;
}
int nvmlDeviceGetUtilizationRates(Device *d, Rates *rates) {
    *rates = d->rates;
    return d == devices + 3 ? 3 : 0;
}
int nvmlDeviceGetMemoryInfo(Device *d, Memory *memory) {
    *memory = (Memory){80ULL << 30, (80 - d->gib) << 30, d->gib << 30};
    return 0;
}
int nvmlDeviceGetUUID(Device *d, char *uuid, unsigned size) {
    return snprintf(uuid, size, "%s", d->uuid) < 0;
}
"""
WORKS, WAITS, IDLE = Load(True, True, 70 << 30), Load(True, False, 5 << 30), Load(False, False, 0)


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    needs.programs("gcc")
    folder = tmp_path_factory.mktemp("nvml")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=NVML, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "PATH": str(folder)}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, [WORKS, WAITS, IDLE]),
        ({"CUDA_VISIBLE_DEVICES": "2, 0,7,1"}, [IDLE, WORKS]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-aa22,GPU-b,GPU-aa"}, [WAITS, IDLE]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, []),
        ({"MIG": "1"}, None),
        ({"MIG": "1", "CUDA_VISIBLE_DEVICES": "MIG-dd55"}, None),
        ({"MIG": "1", "LOST": "1", "CUDA_VISIBLE_DEVICES": "0,2"}, [WORKS, IDLE]),
        ({"LOST": "1"}, None),
        ({"CRASH": "1"}, None),
    ],
)
def test_nvml_tells_of_the_gpus_that_the_job_can_see(nvml, environ, expected):
    assert Gauge(Machine(gpus=4), nvml | environ).read() == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "echo '100, 11, 19818, GPU-0'; echo '0, [N/A], [N/A], GPU-1'",
            [Load(True, True, 19818 << 20), Load(False, None, None)],
        ),
        ("echo '[N/A], [N/A], 59, GPU-0'", None),
        ("echo 'Unable to determine the device handle for GPU0: Unknown Error'; exit 15", None),
        ("", None),
    ],
)
def test_nvidia_smi_serves_where_the_library_does_not(nvml, tmp_path, body, expected):
    query = "--query-gpu=utilization.gpu,utilization.memory,memory.used,uuid"
    write_files(tmp_path, {"nvidia-smi": f"#!/bin/sh\n[ $1 = {query} ] || exit 2\n{body}"})
    environ = nvml | {"NO_DRIVER": "1", "PATH": str(tmp_path)}
    assert Gauge(Machine(gpus=2), environ).read() == expected


def test_a_hung_driver_is_given_up_on_and_leaves_nothing_behind(nvml, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_TIMEOUT", 0.2)
    before = psutil.Process().children()
    assert Gauge(Machine(gpus=3), nvml | {"HANG": str(tmp_path / "hung")}).read() is None
    wait_until(lambda: set(psutil.Process().children()) <= set(before))


def test_closing_ends_a_reading(nvml, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_TIMEOUT", 3600)
    gauge = Gauge(Machine(gpus=3), nvml | {"HANG": str(tmp_path / "hung")})
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(gauge.read)
        wait_until((tmp_path / "hung").exists)
        gauge.close()
        assert reading.result() is None


def test_nvidia_smi_serves_in_a_process_whose_children_are_reaped_for_it(tmp_path, nvml):
    write_files(tmp_path, {"nvidia-smi": "#!/bin/sh\necho '0, 0, 0, GPU-0'"})
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        environ = nvml | {"NO_DRIVER": "1", "PATH": str(tmp_path)}
        assert Gauge(Machine(gpus=1), environ).read() == [IDLE]
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_host_without_devices_has_no_load():
    assert Gauge(Machine(), {}).read() == []


def process(core, utilization, tensors, error=""):
    cores = {str(n): {"neuroncore_utilization": utilization * (n == core)} for n in range(3)}
    by_core = {str(core): {"model_code": 5, "tensors": tensors}}
    used = {"usage_breakdown": {"host": {"tensors": 99}, "neuroncore_memory_usage": by_core}}
    counters = {"period": 1.0, "neuroncores_in_use": cores, "error": error}
    memory = {"neuron_runtime_used_bytes": used, "error": ""}
    return {"error": "", "report": {"neuroncore_counters": counters, "memory_used": memory}}


RANKS = {"neuron_runtime_data": [process(0, 0, 10), process(1, 0.4, 20)]}
FREE = Load(False, None, 0)


@pytest.mark.parametrize(
    ("report", "visible", "expected"),
    [
        (RANKS, "", [Load(False, None, 15), Load(True, None, 25), FREE]),
        (RANKS, "1-2", [Load(True, None, 25), FREE]),
        ({"neuron_runtime_data": []}, "", [FREE] * 3),
        ({"neuron_runtime_data": [], "neuron_hardware_info": {"error": "no driver"}}, "", None),
        ({"neuron_runtime_data": [process(0, 0, 0, error="denied")]}, "", None),
        ({"neuron_runtime_data": [{"error": "denied", "report": None}]}, "", None),
        ({"system_data": {}}, "", None),
    ],
)
def test_neuron_monitor_tells_of_each_core(tmp_path, report, visible, expected):
    monitor = f"""#!/bin/sh
        [ $1 = -c ] && grep -q neuroncore_counters "$2" || exit 2
        echo '{{"neuron_runtime_data": []}}'
        echo '{json.dumps(report)}'
        exec sleep 600
    """
    write_files(tmp_path, {"neuron-monitor": monitor})
    environ = {"PATH": f"{tmp_path}:/usr/bin:/bin", "NEURON_RT_VISIBLE_CORES": visible}
    before = psutil.Process().children()
    assert Gauge(Machine(neuron_cores=3), environ).read() == expected
    wait_until(lambda: set(psutil.Process().children()) <= set(before))


def test_cores_are_unreadable_without_neuron_monitor(tmp_path):
    assert Gauge(Machine(neuron_cores=2), {"PATH": str(tmp_path)}).read() is None


@pytest.mark.parametrize(("visible", "lost"), [("2,1", {1: "[GPU is lost]"}), ("0", {})])
def test_a_lost_gpu_is_noted_if_it_is_the_jobs(nvml, visible, lost):
    gauge = Gauge(Machine(gpus=3), nvml | {"LOST": "1", "CUDA_VISIBLE_DEVICES": visible})
    gauge.read()
    assert gauge.lost == lost


@pytest.mark.parametrize("source", ["OFF_THE_BUS", "NO_DRIVER"])
def test_a_gpu_without_a_handle_is_lost(nvml, tmp_path, source):
    said = "Unable to determine the device handle for GPU1: 0000:C1:00.0: Unknown Error"
    rows = "echo 0, 0, 5, GPU-a; echo 0, 0, 5, GPU-c"
    write_files(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{said}'; {rows}"})
    gauge = Gauge(Machine(gpus=3), nvml | {source: "1", "PATH": str(tmp_path)})
    assert gauge.read() is None
    assert gauge.lost == {1: "[Unable to determine the device handle]"}
