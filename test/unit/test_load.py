"""Reading the devices, against stand-ins for NVML's library and neuron-monitor."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest
from harness import gpus as nvml
from harness.cluster import write_files
from harness.gpus import COMPUTING, IDLE, MIG, WAITING, StandInGpus
from harness.waiting import wait_until

from trainlaunch.hardware import load
from trainlaunch.hardware.gpus import _find_pynvml, count_gpus
from trainlaunch.hardware.load import Load, LoadReader
from trainlaunch.hardware.machine import Machine, discover_machine
from trainlaunch.process.signals import is_alive

AT_WORK = Load(True, True, 19818 << 20, utilization=1.0, total=81559 << 20, clock=1980)
OTHERS = replace(COMPUTING, errors={"handle": nvml.NO_PERMISSION})


@pytest.fixture
def load_reader_of():
    with ExitStack() as stack:

        def load_reader_of(gpus, **variables):
            return stack.enter_context(
                closing(LoadReader(Machine(gpus=4), gpus.environ | variables))
            )

        yield load_reader_of


@pytest.fixture
def new_children():
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


def indices(loads):
    return loads and [it.index for it in loads]


def test_one_child_gives_every_reading_until_it_is_closed(tmp_path, load_reader_of, new_children):
    gpus = StandInGpus(tmp_path, COMPUTING, IDLE)
    load_reader = load_reader_of(gpus)
    assert not new_children()
    assert load_reader.read() == [AT_WORK, Load(False, False, 0, 0.0, 81559 << 20, 345, index=1)]
    [child] = new_children()
    gpus.set(1, WAITING, utilization=40)
    assert load_reader.read()[1] == replace(AT_WORK, moves_memory=False, utilization=0.4, index=1)
    assert new_children() == {child}
    load_reader.close()
    assert load_reader.read() is None
    wait_until(lambda: not new_children())


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2, 0,7,1", [2, 0]),
        ("GPU-a1,GPU-a2,GPU-a", [1, 2]),
        ("", []),
        ("-1", []),
        ("0,3", None),
        ("MIG-dd55", None),
    ],
)
def test_only_the_gpus_that_the_job_can_see_are_read(tmp_path, load_reader_of, visible, expected):
    load_reader = load_reader_of(
        StandInGpus(tmp_path, IDLE, IDLE, IDLE, MIG), CUDA_VISIBLE_DEVICES=visible
    )
    assert indices(load_reader.read()) == expected
    assert not load_reader.lost


@pytest.mark.parametrize("files", [{}, {"nvidia-smi": "#!/bin/sh\nexit 15"}])
def test_gpus_are_counted_and_read_without_nvidia_smi(tmp_path, files):
    write_files(tmp_path, files)
    environ = StandInGpus(tmp_path, COMPUTING, IDLE).environ | {"PATH": str(tmp_path)}
    machine = discover_machine(environ, tmp_path)
    with closing(LoadReader(machine, environ)) as load_reader:
        assert (machine.gpus, indices(load_reader.read())) == (2, [0, 1])


def test_the_gpus_of_other_jobs_are_neither_counted_nor_numbered(tmp_path, load_reader_of):
    gpus = StandInGpus(tmp_path, OTHERS, IDLE, OTHERS, COMPUTING)
    assert count_gpus(gpus.environ) == 2
    assert indices(load_reader_of(gpus).read()) == [1, 3]
    load_reader = load_reader_of(gpus, CUDA_VISIBLE_DEVICES="1,0,2")
    assert indices(load_reader.read()) == [3, 1]
    gpus.set(3, errors={"handle": nvml.LOST})
    assert (load_reader.read(), load_reader.lost) == (None, {3: "[GPU is lost]"})


def test_a_lost_gpu_is_noted_if_it_is_the_jobs(tmp_path, load_reader_of):
    gpus = StandInGpus(tmp_path, COMPUTING, COMPUTING)
    ours, others = load_reader_of(gpus), load_reader_of(gpus, CUDA_VISIBLE_DEVICES="0")
    for errors, lost in (
        ({"utilization": nvml.UNKNOWN}, {}),
        ({"utilization": nvml.NO_PERMISSION}, {}),
        ({"utilization": nvml.RESET_REQUIRED}, {1: "[GPU requires reset]"}),
        ({"handle": nvml.UNKNOWN}, {1: "[Unable to determine the device handle]"}),
        ({"handle": nvml.LOST}, {1: "[GPU is lost]"}),
    ):
        gpus.set(1, errors=errors)
        assert (ours.read(), ours.lost) == (None, lost)
        assert (others.read(), others.lost) == ([AT_WORK], {})
    assert count_gpus(gpus.environ) == 2


@pytest.mark.parametrize("old_driver", [False, True])
def test_only_heat_and_the_hardware_are_slowdowns(tmp_path, load_reader_of, old_driver):
    gpus = StandInGpus(tmp_path, COMPUTING, old_driver=old_driver)
    load_reader = load_reader_of(gpus)
    for reasons, slowdown in (
        (nvml.GPU_IDLE | nvml.APPLICATION_CLOCKS | nvml.POWER_CAP, ""),
        (nvml.SW_THERMAL | nvml.POWER_CAP, "heat"),
        (nvml.HW_THERMAL | nvml.HW_SLOWDOWN, "heat"),
        (nvml.HW_SLOWDOWN, "hardware"),
        (nvml.POWER_BRAKE, "hardware"),
    ):
        gpus.set(0, reasons=reasons)
        assert load_reader.read()[0].slowdown == slowdown
    assert load_reader.read()[0].used == (19818 + 479 * old_driver) << 20


def test_a_figure_that_is_not_supported_spoils_no_other(tmp_path, load_reader_of):
    gpus = StandInGpus(tmp_path, COMPUTING)
    load_reader = load_reader_of(gpus)
    unknown = {"memory": {"used": None, "total": None}, "clock": {"clock": None}}
    for call in ("memory", "clock", "reasons", "uuid"):
        gpus.set(0, errors={call: nvml.NOT_SUPPORTED})
        assert load_reader.read() == [replace(AT_WORK, **unknown.get(call, {}))]


@pytest.mark.parametrize("fault", [nvml.DRIVER_NOT_LOADED, nvml.CRASH])
def test_a_driver_that_fails_costs_only_that_reading(tmp_path, load_reader_of, fault):
    gpus = StandInGpus(tmp_path, COMPUTING)
    load_reader = load_reader_of(gpus)
    gpus.set_driver(fault)
    assert (count_gpus(gpus.environ), load_reader.read()) == (0, None)
    gpus.set_driver(nvml.SUCCESS)
    assert load_reader.read() == [AT_WORK]


def test_a_hung_driver_is_given_up_on(tmp_path, load_reader_of, new_children, monkeypatch):
    monkeypatch.setattr(load, "_TIMEOUT", 0.2)
    gpus = StandInGpus(tmp_path, COMPUTING)
    gpus.set_driver(nvml.HANG)
    assert load_reader_of(gpus).read() is None
    wait_until(lambda: not new_children())


def test_a_child_that_cannot_be_killed_gets_no_company(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_TIMEOUT", 0.1)
    monkeypatch.setattr("trainlaunch.hardware.tool._TIME_TO_DIE", 0)
    write_files(tmp_path, {"neuron-monitor": "#!/bin/sh\nexec /bin/sleep 600"})
    unkilled = []
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "kill", lambda child: unkilled.append(child))
        with closing(LoadReader(Machine(neuron_cores=1), {"PATH": str(tmp_path)})) as load_reader:
            assert (load_reader.read(), load_reader.read()) == (None, None)
    for child in unkilled:
        child.kill()
        child.wait()
    assert len(unkilled) == 1


def test_closing_ends_a_reading(tmp_path, load_reader_of, monkeypatch):
    monkeypatch.setattr(load, "_TIMEOUT", 3600)
    gpus = StandInGpus(tmp_path, COMPUTING)
    gpus.set_driver(nvml.HANG)
    load_reader = load_reader_of(gpus)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(load_reader.read)
        wait_until(lambda: gpus.has_hung)
        load_reader.close()
        assert reading.result() is None


def test_a_hung_child_ends_with_its_supervisor(tmp_path):
    gpus = StandInGpus(tmp_path, COMPUTING)
    gpus.set_driver(nvml.HANG)
    code = "import os, trainlaunch.hardware.gpus as gpus; gpus.count_gpus(os.environ)"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | gpus.environ) as parent:
        wait_until(lambda: gpus.has_hung)
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: not is_alive(child))


def test_a_child_that_was_killed_and_reaped_for_us_is_replaced(
    tmp_path, load_reader_of, new_children
):
    load_reader = load_reader_of(StandInGpus(tmp_path, COMPUTING))
    assert load_reader.read() == [AT_WORK]
    [child] = new_children()
    child.send_signal(signal.SIGKILL)
    child.wait()
    assert load_reader.read() == [AT_WORK]


def test_a_users_own_pynvml_is_not_imported(tmp_path, load_reader_of, monkeypatch):
    write_files(tmp_path, {"pynvml.py": "raise SystemExit"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    _find_pynvml.cache_clear()
    assert load_reader_of(StandInGpus(tmp_path, COMPUTING), PYTHONPATH=str(tmp_path)).read() == [
        AT_WORK
    ]


def test_no_child_is_started_where_there_is_no_driver(monkeypatch):
    monkeypatch.setattr("trainlaunch.hardware.gpus._LIBRARY", "libnvidia-ml.so.absent")
    monkeypatch.delattr(subprocess, "Popen")
    assert count_gpus({}) == 0


def test_a_host_without_devices_has_no_load():
    assert LoadReader(Machine(), {}).read() == []


def process(core, utilization, tensors, error=""):
    cores = {str(n): {"neuroncore_utilization": utilization * (n == core)} for n in range(3)}
    by_core = {str(core): {"model_code": 5, "tensors": tensors}}
    used = {"usage_breakdown": {"host": {"tensors": 99}, "neuroncore_memory_usage": by_core}}
    counters = {"period": 1.0, "neuroncores_in_use": cores, "error": error}
    memory = {"neuron_runtime_used_bytes": used, "error": ""}
    return {"error": "", "report": {"neuroncore_counters": counters, "memory_used": memory}}


RANKS = {"neuron_runtime_data": [process(0, 0, 10), process(1, 0.4, 20)]}
FREE = [Load(False, None, 0, index=n) for n in range(3)]


@pytest.mark.parametrize(
    ("report", "visible", "expected"),
    [
        (RANKS, "", [Load(False, None, 15), Load(True, None, 25, index=1), FREE[2]]),
        (RANKS, "1-2", [Load(True, None, 25, index=1), FREE[2]]),
        ({"neuron_runtime_data": []}, "", FREE),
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
    assert LoadReader(Machine(neuron_cores=3), environ).read() == expected
    wait_until(lambda: set(psutil.Process().children()) <= set(before))


def test_cores_are_unreadable_without_neuron_monitor(tmp_path):
    assert LoadReader(Machine(neuron_cores=2), {"PATH": str(tmp_path)}).read() is None
