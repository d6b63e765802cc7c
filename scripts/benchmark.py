"""Time td.train, with its default recording, beside JAX and hand-tuned Numba on the same workloads.

    pip install ".[benchmark]"
    python scripts/benchmark.py [WORKLOAD ...] [--learners N] [--envs N] [--steps N] [--repeats N]

Each program gets its own process, and the three take turns on each workload. Figures are millions of steps a second,
the median of the calls after the first. Matching episode counts show that the three did the same work.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

TABULAR = ["q-sweep", "q-sweep-markov", "q-single", "q-shared", "td-lambda", "sarsa-lambda"]
PROGRAMS = ["torchtd", "jax", "numba"]


def measure(program, workload, options):
    script = Path(__file__).with_name("peers") / f"{program}_peer.py"
    done = subprocess.run([sys.executable, script, workload, *options], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{script.name} failed on {workload}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=TABULAR, help=", ".join(TABULAR))
    for size in "learners", "envs", "steps":
        parser.add_argument(f"--{size}", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = vars(parser.parse_args())
    workloads = arguments.pop("workloads")
    for unknown in set(workloads) - set(TABULAR):
        parser.error(f"there is no workload {unknown}")
    options = [f"--{name}={value}" for name, value in arguments.items() if value]

    print(f"{'workload':16}{'torchtd':>8}{'JAX':>8}{'Numba':>8}{'/ JAX':>8}{'/ Numba':>9}   first call (s)    episodes")
    ratios = []
    for workload in workloads:
        rows = [measure(program, workload, options) for program in PROGRAMS]
        ours, jax, numba = (row["steps_per_s"] / 1e6 for row in rows)
        ratios.append((ours / jax, ours / numba))
        first, episodes = (" / ".join(f"{row[key]:.1f}" for row in rows) for key in ("first_call_s", "episodes"))
        print(
            f"{workload:16}{ours:8.1f}{jax:8.1f}{numba:8.1f}{ours / jax:8.1f}{ours / numba:9.2f}   {first:18}{episodes}"
        )
    jax, numba = (math.prod(column) ** (1 / len(column)) for column in zip(*ratios, strict=True))
    print(f"{'geometric mean':40}{jax:8.1f}{numba:9.2f}")


if __name__ == "__main__":
    main()
