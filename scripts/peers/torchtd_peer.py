"""The workloads through td.train, with its default recording."""

import math

import numpy as np
from torch import nn
from workloads import Workload, main

import torchtd as td

FEATURES = {
    "car": td.Tiles(tilings=8, tiles=8),
    "net": td.Network(lambda: nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)), inputs="scaled"),
}


def build(work: Workload):
    # The peers give each learner its own noise. Learners that share a seed would walk in step and flatter the
    # caches, so only a few step sizes are crossed with many seeds.
    count = math.gcd(8, work.learners)
    low, high = work.alpha
    alpha = td.Sweep(np.unique(low + (high - low) * (np.arange(count) + 0.5) / count))
    rule = {"walk": td.TD, "net": td.TD, "q": td.QLearning, "shared": td.QLearning}.get(work.kind, td.Sarsa)
    rule, features = rule(alpha, work.gamma, work.lam), FEATURES.get(work.kind)
    walks = work.kind in ("walk", "net")
    if walks:
        env = td.envs.RandomWalk(19, rewards=(-1, 1))
    else:
        env = td.envs.MountainCar() if features else td.envs.Racetrack(observe="state" if work.markov else "position")
    seeds = work.learners // len(alpha.values)

    exact = td.evaluate(env).v if walks else None

    def run():
        result = td.train(
            env,
            rule,
            features=features,
            seeds=seeds,
            envs=work.envs,
            steps=work.steps,
            device=work.device,
            progress=False,
        )
        if exact is not None and work.steps >= 4000:  # a walk's episode count does not depend on learning
            error = (result.values.mean((0, 1)).cpu() - exact).square().mean().sqrt()
            assert error < 0.1, f"the walk's values were not learnt: their RMS error is {error}"
        return float(result.summary["episodes"].mean()) / work.envs

    return run


if __name__ == "__main__":
    main("torchtd", build)
