"""A few seeds of `scripts/differential`, chosen to cover much."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.cases import in_full
from harness.differential import MODES, Script, disagreements

# With a part that each is there for, as a change to the generator gives every seed a new script.
SEEDS = {
    450: ("signal handlers", "SIGTERM in a thread"),
    1697: ("KeyboardInterrupt", "stderr to a file"),
    4797: ("reused descriptors", "segfault in a thread"),
    4162: ("abort without the GIL in a thread", "closerange"),
    84919: ("slow thread", "excepthook that exits"),
    1636: ("SIGINT while a file trickles", "finally"),
    971: ("SIGINT", "except KeyboardInterrupt that exits"),
    163: ("SIGINT", "SIGINT handler", "signal handlers"),
    15716: ("detached child", "return", "setsid"),
    566: ("detached child", "exception"),
}
# The other modes import torch, which costs many times what the script does.
IN_ALL_MODES = (84919, 1636, 15716)
BEGINNINGS = {
    (219, "ready"): "patch",
    (85, "ready"): "opening patcher",
    (5, "ready"): "opening talker",
    (11, "ready"): "opening patches",
    (0, "ready"): "opening locker",
    (458, "ready"): "preload seeder",
    (14, "ready-torchrun"): "opening torch_seeder",
    (17, "ready-torchrun"): "opening before_torch",
}


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: ", ".join(SEEDS[seed]))
def test_a_script_ends_as_under_plain_python(tmp_path, seed):
    script = Script.of(seed)
    assert set(SEEDS[seed]) <= set(script.parts)
    modes = MODES if seed in IN_ALL_MODES else ["process"]
    with ThreadPoolExecutor() as pool:  # A slow clean-up is then waited for once.
        found = list(pool.map(lambda mode: disagreements(seed, tmp_path / mode, [mode]), modes))
    assert not any(found), f"{found}\n{script.text}"


@pytest.mark.parametrize(
    ("seed", "mode"),
    [case if case[1] == "ready" else in_full(*case) for case in BEGINNINGS],
    ids=BEGINNINGS.values(),
)
def test_a_ready_rank_behaves_as_a_new_python(tmp_path, seed, mode):
    script = Script.of(seed).begun(seed, mode)
    assert BEGINNINGS[seed, mode] in script.parts
    assert not disagreements(seed, tmp_path, [mode]), script.text
