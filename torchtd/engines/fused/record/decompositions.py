"""Operators that are lowered by writing them in simpler ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _bucketize(x: Any, edges: Tensor, out_int32: bool = False, right: bool = False, side: str | None = None) -> Tensor:
    x = torch.as_tensor(x, device=edges.device)[..., None]
    edges = edges if edges.dim() == 1 else edges[..., None, :]
    passed = ~(x < edges) if right or side == "right" else ~(x <= edges)
    return passed.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _searchsorted(edges: Tensor, x: Any, sorter: Tensor | None = None, **options: Any) -> Tensor:
    return _bucketize(x, edges, **options)  # a count does not depend on the order


def _isin(x: Any, among: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    device = (x if isinstance(x, Tensor) else among).device
    x, among = (torch.as_tensor(part, device=device) for part in (x, among))
    return (x[..., None] == among.ravel()).any(-1) ^ invert


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    total = (x - top).exp().sum(dim, keepdim=True).log() + top
    return total if keepdim else total.squeeze(dim)


def _log1p(x: Tensor) -> Tensor:
    rounded = 1 + x  # dividing by what was really added cancels the rounding
    return torch.where((rounded == 1) | (x == torch.inf), x, rounded.log() * (x / (rounded - 1)))


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "bucketize": _bucketize,
    "searchsorted": _searchsorted,
    "isin": _isin,
    "logsumexp": _logsumexp,
    "log1p": _log1p,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "count_nonzero": lambda x, dim=None: (x != 0).sum(dim),
    "take": lambda table, index: table.ravel()[index],
    "embedding": lambda table, index, *_: table.index_select(0, index.ravel()).view(*index.shape, -1),
    "addmm": lambda bias, a, b, beta=1, alpha=1: beta * bias + alpha * (a @ b),
    # A network's activations, and their gradients as autograd names them
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "silu": lambda x: x * x.sigmoid(),
    "threshold_backward": lambda grad, x, threshold: torch.where(x <= threshold, 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, _: torch.where(x > 0, grad, grad * slope),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu_backward": _silu_backward,
}
