"""Reads learnt weights outside a step, as the policy read them inside it."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtd.config.component import map_tree
from torchtd.config.sweep import Varying
from torchtd.errors import SettingError
from torchtd.features import Features
from torchtd.features.predict import values_at
from torchtd.ops.devices import repeated
from torchtd.step.job import Components

PAIRS_AT_ONCE = 4096  # of a learner and an observation


class Learnt(NamedTuple):
    """The reading half of `Weights`. `learners` is [n], each with its own observation, or [m, 1], each with all."""

    features: Features
    weights: Tensor
    learners: Tensor
    available: Tensor | None  # [observation, action]

    def read_all(self, obs: Tensor) -> Tensor:
        return masked(values_at(self.features, self.weights, self.learners, obs), self.available, obs)

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        values = values_at(self.features, self.weights, self.learners, obs)
        return values if action is None or values.dim() == 1 else values.gather(1, action[:, None])[:, 0]


def masked(values: Tensor, available: Tensor | None, obs: Tensor) -> Tensor:
    """Action values with -infinity for each action that is not available."""
    if available is None:
        return values
    return torch.where(available.to(values.device)[obs.long()], values, -torch.inf)


class _NotKept:
    """Stands for a schedule, or for memory that a result does not keep. Any use of it fails."""


def through_acting(values: Learnt, one: Components, extra: dict[str, Tensor], obs: Tensor) -> Tensor:
    """`values.read_all(obs)`, but by way of the rule's own `acting`, with its other arrays of weights."""
    learners, places = torch.broadcast_tensors(values.learners, torch.arange(len(obs), device=obs.device))
    obs = obs.to(values.weights.dtype) if obs.is_floating_point() else obs
    pairs = zip(learners.ravel().split(PAIRS_AT_ONCE), places.ravel().split(PAIRS_AT_ONCE), strict=True)
    found = [_act(values._replace(learners=some), one, extra, obs[at]) for some, at in pairs]
    return torch.cat(found).unflatten(0, learners.shape)


def _act(values: Learnt, one: Components, extra: dict[str, Tensor], obs: Tensor) -> Tensor:
    rule = one.rule
    if rule.gamma is None:
        rule = rule.with_settings(gamma=1.0 if one.env is None else float(one.env.gamma))
    rule = map_tree(rule, Varying, lambda schedule, place: _NotKept())
    rule = repeated(rule, len(obs), values.weights.dtype, values.weights.device)
    parameters = list(inspect.signature(rule.acting).parameters.values())[1:]
    named = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    memory: dict[str, Any] = dict.fromkeys(named, _NotKept())
    # An array of one weight may be a `number()`. That, and an array of another length, is not over these features.
    alike = [
        name for name, array in extra.items() if array.shape[1:] != (1,) and len(array[0]) == len(values.weights[0])
    ]
    memory |= {name: values._replace(weights=extra[name]) for name in alike}
    try:
        return rule.acting(values, **memory).read_all(obs)
    except (AttributeError, KeyError, TypeError) as error:
        raise SettingError(
            f"rule {type(rule).__name__} acts on more than the weights that a result keeps, so the result cannot act "
            f"as it did: use result.weights, or let its acts_on_values(features) return True ({error})"
        ) from error
