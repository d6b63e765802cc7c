"""The deep workloads through td.train, with its default recording."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from deep_workloads import SIDE, Workload, main
from torch import nn

import torchtd as td


@dataclass(frozen=True)
class Rally(td.Environment):
    """The game on a grid that deep_workloads.py describes."""

    n_actions = 2
    gamma = 0.99
    max_episode_steps = 500

    def reset(self, noise):
        column, heading = self.serve(noise)
        crossed = torch.zeros(len(noise), SIDE, SIDE, dtype=torch.bool, device=column.device)
        return noise.full(0.0), column, heading, noise.full(float(SIDE // 2)), crossed

    def serve(self, noise):
        return (SIDE * noise.uniform("column")).floor(), (2 * noise.uniform("heading")).floor() * 2 - 1

    def step(self, state, action, noise):
        row, column, heading, paddle, crossed = state
        crossed = crossed | cell(row, column)
        heading = torch.where((column + heading < 0) | (column + heading >= SIDE), -heading, heading)
        row, column, paddle = row + 1, column + heading, (paddle + (2 * action - 1)).clamp(1, SIDE - 2)
        landed = row == SIDE - 1
        missed = landed & ((column - paddle).abs() > 1)
        ball = (
            torch.where(landed, *pair) for pair in zip((0, *self.serve(noise)), (row, column, heading), strict=True)
        )
        return (*ball, paddle, crossed & ~landed[:, None, None]), 1.0, missed

    def observation(self, state):
        row, column, heading, paddle, crossed = state
        bat = cell(torch.full_like(row, SIDE - 1), paddle, reach=1)
        return torch.stack([bat, cell(row, column), cell(row + 1, column + heading), crossed], 1).to(row.dtype)


def cell(row, column, reach=0):
    places = torch.arange(SIDE, dtype=row.dtype, device=row.device)
    return (places[:, None] == row[:, None, None]) & ((places - column[:, None, None]).abs() <= reach)


class Convolutional(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.convolution = nn.Conv2d(4, channels, 3)
        self.rest = nn.Sequential(
            *(nn.LayerNorm(channels), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(channels * (SIDE - 2) ** 2, width), nn.LayerNorm(width), nn.ReLU()),
            nn.Linear(width, 2),
        )

    def forward(self, grid):
        return self.rest(self.convolution(grid).permute(0, 2, 3, 1))


def perceptron(work: Workload):
    layers = []
    for inputs, outputs in itertools.pairwise((4, *work.hidden)):
        layers.append(nn.Linear(inputs, outputs))
        if work.kind != "dqn":
            layers.append(nn.LayerNorm(outputs, elementwise_affine=work.kind == "pqn"))
        layers.append(nn.LeakyReLU() if work.kind == "stream" else nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(work.hidden[-1], 2))


def features_of(work: Workload):
    if work.kind == "fourier":
        return td.Fourier(work.order)
    if work.grid:
        return td.Network(lambda: Convolutional(*work.hidden))
    if work.own_module:
        return td.Network(lambda: perceptron(work), inputs="scaled")
    activation = "leaky-relu" if work.kind == "stream" else "relu"
    return td.MLP(work.hidden, activation, norm=work.kind != "dqn", affine=work.kind == "pqn", inputs="scaled")


def agent_of(work: Workload, alpha):
    """The rule and the optimiser."""
    if work.kind == "stream":
        return td.StreamQ(alpha=alpha, lam=work.lam, reward_scale=1.0), td.ObGD(kappa=2)
    if work.kind == "dqn":
        sizes = {"batch": work.batch, "buffer": work.buffer, "every": work.every, "refresh": work.refresh}
        return td.DQN(alpha=alpha, warmup=0, double=False, **sizes), td.Adam()
    if work.kind == "pqn":
        sizes = {"batch": work.batch, "rollout": work.every, "epochs": work.epochs}
        return td.PQN(alpha=alpha, lam=work.lam, reward_scale=0.1, **sizes), td.Adam(clip=10)
    return td.Sarsa(alpha, lam=work.lam), td.SGD()


def build(work: Workload):
    env, features = Rally() if work.grid else td.envs.CartPole(), features_of(work)
    # The peer gives each learner its own noise, so only two step sizes are crossed with the seeds.
    (low, high), count = work.alpha, math.gcd(2, work.learners)
    rule, optimizer = agent_of(work, td.Sweep(low + (high - low) * (np.arange(count) + 0.5) / count))
    policy = td.EpsilonGreedy(td.LinearDecay(1.0, 0.05, steps=work.steps / 5))

    def run():
        result = td.train(
            env,
            rule,
            features=features,
            optimizer=optimizer,
            policy=policy,
            seeds=work.learners // count,
            envs=work.envs,
            steps=work.steps,
            device=work.device,
            dtype=torch.float32,
            progress=False,
        )
        lengths = result.curve_arrays["length"][:, 3 * len(result.bin_ends) // 4 :]
        # Bins of short episodes hold more of them, hence the harmonic mean. Like the peer, count at least one.
        ends_per_step = np.ma.masked_invalid(1 / lengths).mean(1).filled(4 / (work.envs * work.steps))
        return float(np.mean(1 / ends_per_step))

    return {"td.train": run}


if __name__ == "__main__":
    main("torchtd", build)
