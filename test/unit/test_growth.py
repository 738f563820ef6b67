"""The warnings ahead of time, on generated readings."""

import math
import random

import pytest

from trainlaunch.diagnose.shortage import JobMemory, ProcessMemory
from trainlaunch.hardware.disks import Disk
from trainlaunch.hardware.memory import FreeMemory
from trainlaunch.metrics.findings import host_findings
from trainlaunch.metrics.growth import GpuHistory, HostHistory, Trend

GIB = 2**30


def first_warning(share_at, seconds, every=1.0):
    """The share of the time that is left at the first forecast. `share_at` gives the use."""
    trend = Trend()
    for n in range(int(seconds / every)):
        trend.add(n * every, used := share_at(n * every))
        if forecast := trend.forecast(1 - used):
            return 1 - n * every / seconds, forecast
    return None


@pytest.mark.parametrize("seed", range(12))
def test_a_steady_leak_is_warned_of_with_a_third_of_its_time_left(seed):
    dice = random.Random(seed)
    seconds, base = dice.choice([60, 100, 900, 3 * 86400]), dice.uniform(0.1, 0.8)
    stairs = dice.choice([15, 40, 10**6])

    def used(time):
        grown = math.floor(time / seconds * stairs) / stairs + dice.uniform(0, 0.02)
        return base + (1 - base) * grown

    left, forecast = first_warning(used, seconds, every=max(1, seconds / 1500))
    assert 1 / 3 < left < 0.6
    assert forecast.seconds == pytest.approx(left * seconds, rel=0.3)
    assert not forecast.is_urgent


def test_a_quick_leak_late_in_a_long_job():
    trend = Trend()
    for time in range(0, 100_000, 5):
        trend.add(time, 0.4)
    for time in range(60):
        trend.add(100_000 + time, 0.4 + time / 100)
        if trend.forecast(0.6 - time / 100):
            break
    assert 25 < time < 40


@pytest.mark.parametrize(
    "used",
    [
        lambda time: min(time / 10, 1) * 0.95,
        lambda time: 0.2 + min(time / 100, 1) * 0.4,
        lambda time: 0.1 + 0.8 * (1 - math.exp(-time / 60)),
        lambda time: 0.3 + 0.3 * (time % 40) / 40,
        lambda time: 0.3 + 0.65 * (time > 200),
        lambda time: 0.97 + time * 1e-5,
    ],
    ids=["warm-up", "cache", "slowing cache", "epochs", "jump", "full but level"],
)
def test_what_levels_off_is_no_leak(used):
    assert first_warning(used, 600) is None


def messages(history):
    return [found.message for found in host_findings(history, 1)]


def test_the_process_that_grows_is_named_and_not_the_largest():
    history = HostHistory("algo-2", has_stepped=True)
    for time in range(61):
        sizes = {
            "rank": ProcessMemory("rank 8", 8, 40 * GIB),
            "worker": ProcessMemory("a data-loader worker of rank 9", 9, time * GIB // 10),
        }
        used = sum(it.size for it in sizes.values())
        history.add_memory(time, JobMemory(FreeMemory(50 * GIB - used, 50 * GIB, used)), sizes)
    (found,) = host_findings(history, 1)
    assert (found.kind, found.rank) == ("memory_growth", 9)
    assert found.message.startswith("The job on algo-2 will run out of memory in about 40.0 s")
    assert "A data-loader worker of rank 9 grew to 6 GiB" in found.message
    assert "by 102.4 MiB a second" in found.message


def test_a_gpu_that_fills():
    history = HostHistory("algo-1", has_stepped=True)
    gpu = history.gpus[3] = GpuHistory(80 * GIB)
    for time in range(0, 3600, 10):
        gpu.add(time, 20 * GIB + time * GIB // 100, rank=11)
    (message,) = messages(history)
    assert message.startswith("GPU 3 on algo-1, of rank 11, will run out of memory in about 40 min")


def filling(history, saves):
    for time, count in enumerate(saves):
        history.add_disk(time, Disk("/data", 100 * GIB, (100 - 40 * count) * GIB))
    return messages(history)


def test_the_next_save_is_known_from_two_that_took_room():
    def history():
        return HostHistory("algo-1", has_stepped=True, own_mounts={"/data"})

    assert filling(history(), [0, 0, 1, 2, 2, 2]) == []
    (message,) = filling(history(), [0, 0.5, 1, 1, 1, 2, 2])
    assert message.endswith("It has 20 GiB left of 100 GiB, and a save takes 40 GiB.")


def test_checkpoints_that_rotate_are_no_finding():
    history = HostHistory("algo-1", has_stepped=True, own_mounts={"/data"})
    for time in range(600):
        saves, since = divmod(time, 30)
        kept = min(saves, 4) + max(0, since - 19) / 10
        history.add_disk(time, Disk("/data", 110 * GIB, int((110 - 20 * kept) * GIB)))
        assert messages(history) == []


def test_a_disk_that_others_fill_is_not_the_jobs_concern():
    saves = [0, 1, 1, 2, 2]
    assert filling(HostHistory("algo-1", has_stepped=True, written=GIB), saves) == []
    assert filling(HostHistory("algo-1", has_stepped=True, written=80 * GIB), saves)


def test_a_download_before_the_first_step_is_warned_of_only_when_urgent():
    assert filling(HostHistory("algo-1", own_mounts={"/data"}), [n / 50 for n in range(90)]) == []
    (message,) = filling(HostHistory("algo-1", own_mounts={"/data"}), [n / 50 for n in range(115)])
    assert "will be full in only 11.2 s" in message
