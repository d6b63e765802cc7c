"""Time td.train, with its default recording, beside JAX and hand-tuned Numba on the same workloads.

    pip install ".[benchmark]"
    python scripts/benchmark.py [WORKLOAD ...] [--learners N] [--envs N] [--steps N] [--repeats N] [--device cuda]
    python scripts/benchmark.py --survey [WORD ...]    # torchtd alone: every rule, task, feature map and tool

Each program gets its own process, and the three take turns on each workload. Figures are millions of steps a second,
the median of the calls after the first. Matching episode counts show that the three did the same work.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

from peers.workloads import WORKLOADS

PROGRAMS = ["torchtd", "jax", "numba"]
NEURAL = "neural-td"  # it has no Numba version, and is left out of the means
ABSENT = dict.fromkeys(["steps_per_s", "first_call_s", "episodes"], math.nan)


def measure(program, workload, options, device):
    if program == "numba" and (workload == NEURAL or device != "cpu"):
        return ABSENT
    script = Path(__file__).with_name("peers") / f"{program}_peer.py"
    environment = os.environ | {"JAX_PLATFORMS": device.partition(":")[0]}
    command = [sys.executable, script, workload, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    if done.returncode:
        print(f"{script.name} failed on {workload}", file=sys.stderr)
        return ABSENT
    return json.loads(done.stdout.splitlines()[-1])


def compare(workloads, options, device):
    print(f"{'workload':16}{'torchtd':>9}{'JAX':>9}{'Numba':>8}{'/ JAX':>8}{'/ Numba':>9}   first call (s)    episodes")
    ratios = {}
    for workload in workloads:
        rows = [measure(program, workload, options, device) for program in PROGRAMS]
        ours, jax, numba = (row["steps_per_s"] / 1e6 for row in rows)
        ratios[workload] = ours / jax, ours / numba
        first, episodes = (" / ".join(f"{row[key]:.1f}" for row in rows) for key in ("first_call_s", "episodes"))
        speeds = f"{ours:9.2f}{jax:9.2f}{numba:8.1f}{ours / jax:8.2f}{ours / numba:9.2f}"
        print(f"{workload:16}{speeds}   {first:18}{episodes}", flush=True)
    for title, left_out in ("geometric mean", {NEURAL}), ("  without sarsa-lambda", {NEURAL, "sarsa-lambda"}):
        if kept := [pair for workload, pair in ratios.items() if workload not in left_out]:
            jax, numba = (math.exp(statistics.fmean(map(math.log, column))) for column in zip(*kept, strict=True))
            print(f"{title:42}{jax:8.2f}{numba:9.2f}")
    return not any(math.isnan(over_jax) for over_jax, _ in ratios.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"{', '.join(WORKLOADS)}; or words that the survey's rows must hold")
    for size in "learners", "envs", "steps":
        parser.add_argument(f"--{size}", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--survey", action="store_true")
    arguments = vars(parser.parse_args())
    names = arguments.pop("names")
    if arguments.pop("survey"):
        from survey import survey

        return survey(names)
    for unknown in set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown}")
    options = [f"--{name}={value}" for name, value in arguments.items() if value]
    return compare(names or WORKLOADS, options, arguments["device"])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
