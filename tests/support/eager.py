"""Learners in eager torch, written from the equations, to replay what a spied rule saw. They share no code with it."""

import numpy as np
import torch
from torch import nn


def tensor(numbers):
    return torch.tensor(numbers, dtype=torch.float64)


class Function:
    """Values and gradients of a module, as functions of one flat vector of weights."""

    def __init__(self, module, inputs=tensor):
        self.module, self.inputs = module.double(), inputs

    def values(self, weights, obs):
        nn.utils.vector_to_parameters(weights.detach().clone(), self.module.parameters())
        return self.module(self.inputs(obs))

    def gradient(self, weights, obs, action):
        slopes = torch.autograd.grad(self.values(weights, obs)[action], list(self.module.parameters()))
        return nn.utils.parameters_to_vector(slopes)


class _Rows(nn.Module):
    def __init__(self, count, actions):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(count, actions))

    def forward(self, x):
        return x @ self.weights


def linear(rows, actions):
    return Function(_Rows(rows.shape[1], actions), lambda obs: tensor(rows[obs]))


def normalised(inputs, width, outputs):
    """The streaming agents' kind of network, with one hidden layer."""
    norm = nn.LayerNorm(width, elementwise_affine=False)
    return nn.Sequential(nn.Linear(inputs, width), norm, nn.LeakyReLU(), nn.Linear(width, outputs))


class Standardiser:
    """Keeps every sample, and works the statistics out anew."""

    def __init__(self):
        self.seen = []

    def variance(self):
        return np.var(self.seen, 0, ddof=1) if len(self.seen) > 1 else np.ones_like(self.seen[0])

    def __call__(self, obs):
        return tensor((np.array(obs) - np.mean(self.seen, 0)) / np.sqrt(self.variance() + 1e-8)).clamp(-10, 10)


def through_torch(make, clip=None):
    """One of torch's optimisers, as a function (weights, error, trace) -> None that changes the weights."""
    made = []

    def step(weights, error, trace, **unused):
        if not made:
            made.append(make([weights]))
        weights.grad = -error * trace
        if clip:
            nn.utils.clip_grad_norm_([weights], clip)
        made[0].step()

    return step


def obgd(alpha, kappa=2):
    def step(weights, error, trace, **unused):
        weights += alpha / max(kappa * alpha * max(abs(error), 1) * trace.abs().sum(), 1) * error * trace

    return step


def intentional(alpha):
    kept = {"v": 0, "sigma": 0, "c": 1, "t": 0}

    def step(weights, error, trace, gradient, decay):
        t = kept["t"] = kept["t"] + 1
        kept["v"] = 0.999 * kept["v"] + 0.001 * gradient**2
        scale = (kept["v"] / (1 - 0.999**t)).sqrt() + 1e-8
        kept["sigma"] += (1 - decay) * ((gradient**2 / scale).sum() - kept["sigma"])
        kept["c"] = 0.9998 * kept["c"] + 0.0002 * error**2
        limit = 20 * (kept["c"] / (1 - 0.9998**t)) ** 0.5
        length = max((kept["sigma"] / (1 - decay**t) * (trace**2 / scale).sum()).sqrt(), 1e-8)
        weights += alpha * min(max(error, -limit), limit) * (trace / scale) / length

    return step
