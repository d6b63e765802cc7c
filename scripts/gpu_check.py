"""Run the GPU's tests, then time each workload beside JAX on the same card, all within a time limit.

    pip install ".[dev]" "jax[cuda13]"
    python scripts/gpu_check.py [WORKLOAD ...] [--minutes 9.5] [--device cuda]

Each workload runs with 64 times its learners (or its envs, if they share a table), and at its stated size. Figures are
millions of steps a second after a first call. A run that fails, or has no time left, shows as nan.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

from peers.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
LARGER = 64
MOST_STEPS = 200_000  # JAX launches kernels at every step, so q-single's millions would take it minutes
TEST_SECONDS, RUN_SECONDS = 200, 45


def run(arguments, seconds, **options):
    """The finished Python process, or None if it failed or ran out of time."""
    try:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=max(seconds, 0), check=True, **options)
    except subprocess.SubprocessError:
        return None


def measure(peer, name, sizes, device, deadline):
    options = [f"--{key}={value}" for key, value in (sizes | {"device": device, "repeats": 2}).items()]
    environment = os.environ | {"JAX_PLATFORMS": device.partition(":")[0]}
    seconds = min(RUN_SECONDS, deadline - time.monotonic())
    done = run([f"scripts/peers/{peer}_peer.py", name, *options], seconds, stdout=subprocess.PIPE, env=environment)
    return json.loads(done.stdout.splitlines()[-1]) if done else dict.fromkeys(["steps_per_s", "episodes"], math.nan)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    for unknown in set(arguments.names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown}")
    deadline = time.monotonic() + 60 * arguments.minutes

    probe = f"import torchtd.ops.devices as devices; devices.check_device({arguments.device!r})"
    if not run(["-c", probe], RUN_SECONDS, stderr=subprocess.DEVNULL):
        parser.error(f"torch finds no device {arguments.device!r}")
    tests = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-n=auto",
        "--maxprocesses=8",
        "tests/engines/test_cuda.py",
        "-k",
        "not mock",
    ]
    passed = complete = bool(run(tests, min(TEST_SECONDS, deadline - time.monotonic())))

    print(f"\n{'workload':16}{'learners':>9}{'envs':>9}{'steps':>9}{'torchtd':>10}{'JAX':>10}{'/ JAX':>8}   episodes")
    for factor in LARGER, 1:
        for name in arguments.names or WORKLOADS:
            work = WORKLOADS[name]
            sizes = {"learners": work.learners, "envs": work.envs, "steps": min(work.steps, MOST_STEPS)}
            sizes["envs" if work.envs > 1 else "learners"] *= factor
            rows = [measure(peer, name, sizes, arguments.device, deadline) for peer in ("torchtd", "jax")]
            ours, jax = (row["steps_per_s"] / 1e6 for row in rows)
            episodes = " / ".join(f"{row['episodes']:.1f}" for row in rows)
            speeds = f"{ours:10.2f}{jax:10.2f}{ours / jax:8.2f}"
            print(f"{name:16}{''.join(f'{size:9,}' for size in sizes.values())}{speeds}   {episodes}", flush=True)
            complete &= not math.isnan(ours / jax)
    print(f"\nThe tests {'passed' if passed else 'failed, or ran out of time'}.")
    return complete


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
