"""Simulates jobs from seeds, and checks the coordinator's invariants in each."""

import argparse
import traceback
from collections import Counter
from multiprocessing import Pool

from simulation.invariants import breaches
from simulation.scenario import Scenario
from simulation.world import World


def play(seed):
    try:
        world = World((Scenario.with_rendezvous if seed % 3 == 0 else Scenario.of)(seed)).run()
    except Exception:
        return seed, {"no exception": traceback.format_exc()}, set()
    phases = [began.phase for began in world.hosts[0].begun]
    verdicts = [finish.verdict for host in world.hosts for finish in host.finishes]
    seen = {
        *(f"a {mishap.kind}" for mishap in world.struck),
        "several mishaps" * (len(world.struck) > 1),
        "a restart" * any(phase.attempt > 1 for phase in phases),
        "success" * any(verdict.completed for verdict in verdicts),
        "hosts that end by themselves" * (not world.scenario.shares_fate),
        "over 100 hosts" * (len(world.hosts) > 100),
    }
    return seed, breaches(world), seen - {""}


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each next adds 1")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.runs)
    counts, broken = Counter(), 0
    with Pool() as pool:
        for seed, found, seen in pool.imap_unordered(play, seeds, chunksize=100):
            counts.update(seen)
            broken += bool(found)
            for check, what in found.items():
                print(f"seed {seed}: {check}: {what}", flush=True)
    print("\n".join(f"runs with {what}: {count}" for what, count in sorted(counts.items())))
    print(f"{broken} of {len(seeds)} runs broke an invariant")
    raise SystemExit(bool(broken))


if __name__ == "__main__":
    main()
