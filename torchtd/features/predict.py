"""Values from weights, outside a step."""

import torch
from torch import Tensor

from torchtd.features.base import DenseFeatures, Features, encode, vectors_of
from torchtd.ops.devices import repeated
from torchtd.ops.primitives import ordered_sum

AT_ONCE = 2**22  # weights or inputs that are gathered in one go


def values_at(features: Features, weights: Tensor, learners: Tensor, obs: Tensor) -> Tensor:
    """The values of `learners`, [n], each at its own observation; or of `learners`, [m, 1], at all of them."""
    obs = obs.to(weights.dtype) if obs.is_floating_point() else obs
    features = repeated(features, len(obs), weights.dtype, weights.device)
    if features.sparse:
        return _sums(weights, learners, encode(features, obs, weights.shape[1]))
    assert isinstance(features, DenseFeatures)
    with torch.no_grad():
        values = _products(features, weights, learners, vectors_of(features, obs, weights.shape[1], weights.dtype))
    return values if features.has_actions(weights) else values[..., 0]


def _sums(weights: Tensor, learners: Tensor, active: Tensor) -> Tensor:
    def of(some: Tensor, active: Tensor) -> Tensor:
        rows = some[..., None] * weights.shape[1] + active
        picked = weights.flatten(0, 1).index_select(0, rows.ravel()).view(-1, active.shape[1], *weights.shape[2:])
        return ordered_sum(picked).view(*rows.shape[:-1], *weights.shape[2:])

    if learners.dim() == 1 or active.shape[1] == 1:
        return of(learners, active)
    return torch.cat([of(some, active) for some in learners.split(max(AT_ONCE // active.numel(), 1))])


def _products(features: DenseFeatures, weights: Tensor, learners: Tensor, vectors: Tensor) -> Tensor:
    if learners.dim() == 1:
        size = max(AT_ONCE // weights[0].numel(), 1)
        pairs = zip(learners.split(size), vectors.split(size), strict=True)
        return torch.cat([features.values(weights[some], own[:, None])[:, 0] for some, own in pairs])
    parts = learners[:, 0].split(max(AT_ONCE // max(vectors.numel(), len(vectors) * 256), 1))
    return torch.cat([features.values(weights[some], vectors.expand(len(some), *vectors.shape)) for some in parts])
