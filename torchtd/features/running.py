"""Inputs that are standardised by running statistics: a count, then a mean and a variance for each input."""

import torch
from torch import Tensor

EPSILON = 1e-8
LIMIT = 10.0  # an input that has hardly varied so far would otherwise be huge when it does


def first_statistics(inputs: int) -> Tensor:
    return torch.cat([torch.zeros(1 + inputs), torch.ones(inputs)])


def standardised(vectors: Tensor, statistics: Tensor) -> Tensor:
    """Vectors [learner, n, ...], each by its learner's row of `statistics`."""
    mean, variance = (part.view(len(part), 1, *vectors.shape[2:]) for part in statistics[:, 1:].chunk(2, 1))
    return ((vectors - mean) / (variance + EPSILON).sqrt()).clamp(-LIMIT, LIMIT)
