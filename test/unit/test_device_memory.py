"""The wait for the devices' memory before a restart, against a reader that follows a script."""

import asyncio
import logging

import pytest

from trainlaunch.diagnose.cause import Failure
from trainlaunch.hardware.load import Load
from trainlaunch.restart import device_memory
from trainlaunch.restart.device_memory import DeviceMemory


class LoadReader:
    """Gives each reading, in MiB by device, and then the last for ever."""

    def __init__(self, *readings):
        self.readings, self.lost = list(readings), {}

    def read(self):
        used = self.readings.pop(0) if self.readings[1:] else self.readings[0]
        return used and [Load(False, False, n and n << 20) for n in used]


@pytest.mark.parametrize(
    ("readings", "patience", "said"),
    [
        ([[0, 900], [20, 900]], 3600, []),
        ([[0, 900], [0, 9000], [500, 900], [0, 300]], 3600, ["INFO 8,100 MiB"]),
        ([[0, 900], [400, 0]], 0, ["WARNING 400 MiB"] * 2),
        ([[0], None], 3600, ["WARNING The devices' memory cannot be read"]),
        ([None, [400]], 3600, ["WARNING The devices' memory cannot be read"]),
        ([[0], [None]], 3600, ["WARNING The devices' memory cannot be read"]),
    ],
)
def test_two_restarts(readings, patience, said, monkeypatch):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    monkeypatch.setattr(device_memory, "log", logging.Logger("test"))
    monkeypatch.setattr(device_memory, "_PATIENCE", patience)
    device_memory.log.addHandler(handler)
    load_reader = LoadReader(*readings)

    async def restart_twice():
        memory = DeviceMemory(load_reader, "algo-1")
        await memory.wait_until_free()
        await memory.wait_until_free()

    asyncio.run(restart_twice())
    assert load_reader.readings == readings[-1:]
    assert [line[: len(start)] for line, start in zip(lines, said, strict=True)] == said


def test_a_gpu_that_was_lost_from_the_start_gets_no_restart():
    load_reader = LoadReader(None)
    load_reader.lost = {1: "[GPU requires reset]"}

    async def restart():
        await DeviceMemory(load_reader, "algo-1").wait_until_free()

    with pytest.raises(Failure) as raised:
        asyncio.run(restart())
    assert raised.value.cause.broken == "GPU 1"
