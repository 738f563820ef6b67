"""What a relay remembers of a real pipe."""

import asyncio
import os

import pytest

from trainlaunch.process.relay import Relay, Sink


@pytest.mark.parametrize("log_bars", [None, 60])
def test_reading_ahead_gets_all_that_was_written_and_loses_none(tmp_path, log_bars):
    lines = [f"line {number}\n" for number in range(500)]

    async def relay_to(log):
        pipe, writer = os.pipe()
        relay = Relay(pipe, Sink(log.fileno()), log_bars=log_bars)
        with open(writer, "w", buffering=1) as script:
            for line in lines:
                script.write(line)
                relay.read_ahead()
                assert relay.tail().endswith(line)
        await relay.drained.wait()

    with open(tmp_path / "log", "wb") as log:
        asyncio.run(relay_to(log))
    assert (tmp_path / "log").read_text() == "".join(lines)
