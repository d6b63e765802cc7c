"""Errors as functions of the weights, cheap enough to take for every learner at the end of every bin."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchtd.exact.spans import MAX_DENSE, Array, dense, is_partition, scaled_rows
from torchtd.features.predict import AT_ONCE

Measure = Callable[[Tensor], Tensor]  # from weights [learner, weight] to a number for each, on the CPU
FEW = 512  # features, up to which an error is reduced to a square matrix
DENSE_GAIN = 8  # how much faster a dense product takes each element than a sparse one


def weighted_error(matrix: Array, values: np.ndarray, shares: np.ndarray) -> Measure:
    """The root of the mean of (matrix·w - values)² under `shares`, of which none is zero."""
    if is_partition(matrix):  # each group's distance from its mean, and the spread within the groups
        totals, sums = shares @ matrix, (shares * values) @ matrix
        means = np.divide(sums, totals, np.zeros_like(sums), where=totals > 0)
        spread = (shares * (matrix @ means - values) ** 2).sum()
        rows = sparse.diags_array(np.sqrt(totals), shape=(len(totals) + 1, len(totals)), format="csr")
        return distance(rows, np.append(np.sqrt(totals) * means, np.sqrt(spread)))
    matrix, goal = scaled_rows(np.sqrt(shares), matrix), np.sqrt(shares) * values
    states, count = matrix.shape
    if count > FEW or (sparse.issparse(matrix) and (count**2 > DENSE_GAIN * matrix.size or states * count > MAX_DENSE)):
        return distance(matrix, goal)
    triangle: Array = np.linalg.qr(np.column_stack([dense(matrix), goal]), mode="r")  # a rotation keeps lengths
    return distance(triangle[:, :-1], triangle[:, -1])


def distance(matrix: Array, goal: np.ndarray) -> Measure:
    """|matrix·w - goal|, in float64."""
    total = sparse.csr_array(np.ones((1, len(goal))))  # adds in one order, alone or in a batch

    @np.errstate(all="ignore")  # some learners may have diverged
    def of(weights: Tensor) -> np.ndarray:
        gap = matrix @ weights.cpu().double().numpy().T
        gap -= goal[:, None]
        return np.sqrt(total @ np.square(gap, out=gap))[0]

    size = max(AT_ONCE // 16 // max(matrix.shape), 16)
    return lambda weights: torch.from_numpy(np.concatenate([of(some) for some in weights.split(size)]))


def by_group(groups: Sequence[np.ndarray], measures: Sequence[Measure]) -> Measure:
    """Each group of learners under its own measure, in the dtype of the weights."""

    def of(weights: Tensor) -> Tensor:
        found = torch.empty(len(weights), dtype=weights.dtype)
        for group, measure in zip(groups, measures, strict=True):
            found[group] = measure(weights if len(groups) == 1 else weights[group]).to(weights.dtype)
        return found

    return of
