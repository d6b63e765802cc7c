"""Values from weights, outside a step."""

import numpy as np
import torch
from torch import Tensor

from torchtd.features import Features, encode
from torchtd.job import Settings
from torchtd.primitives import ordered_sum
from torchtd.sweep import Grid, repeated


def values_at(features: Features, weights: Tensor, learners: Tensor, obs: Tensor) -> Tensor:
    """Values from weights [learner, feature(, action)]. `learners` broadcasts against the first axis of `obs`."""
    active = encode(repeated(features, len(obs), weights.dtype, weights.device), obs, weights.shape[1])
    rows = learners[..., None] * weights.shape[1] + active
    picked = weights.flatten(0, 1).index_select(0, rows.ravel()).view(-1, active.shape[1], *weights.shape[2:])
    return ordered_sum(picked).view(*rows.shape[:-1], *weights.shape[2:])


def predict(grid: Grid, settings: Settings, weights: Tensor, obs: Tensor) -> Tensor:
    """Every learner's values under its own features: [learner, observation(, action)]."""
    values = weights.new_empty(grid.size, len(obs), *weights.shape[2:])
    for group in grid.groups(np.arange(grid.size), ("features",)):
        features, learners = grid.pick(settings, int(group[0])).features, torch.from_numpy(group).to(weights.device)
        values[learners] = values_at(features, weights, learners[:, None], obs)
    return values
