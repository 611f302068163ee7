"""Run the simulator over many seeds, or replay one: `python -m tests.simulation --help`."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.loop import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first run")
    parser.add_argument("--seed", type=int, help="replay this run alone, and show its last steps if it fails")
    parser.add_argument("--steps", type=int, default=40, help="how many steps to show")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        print(simulate(arguments.seed, trace_steps=arguments.steps).machine.scenario, "passes")
        return 0
    started_at, injected, failures, steps, peak_share = time.process_time(), Counter(), 0, 0, 0.0
    for seed in range(arguments.first, arguments.first + arguments.runs):
        try:
            run = simulate(seed)
        except AssertionError as error:
            print(str(error).partition("\n")[0], flush=True)
            failures += 1
        else:
            injected += run.machine.injected
            steps, peak_share = steps + len(run.trace), max(peak_share, run.train.peak_share)
    seconds = time.process_time() - started_at
    print(f"{failures} of {arguments.runs:,} runs failed, in {seconds:.0f} s of CPU time and {steps:,} steps")
    print(f"{injected.total():,} faults: {dict(injected.most_common())}")
    print(f"at most {peak_share:.1%} of a budget was held")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
