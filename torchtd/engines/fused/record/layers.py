"""The layers and activations of networks, and their gradients as autograd names them, in simpler operators."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtd.errors import CannotFuse

Sizes = Sequence[int]
Gradients = tuple[Tensor | None, ...]


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else (bias if beta == 1 else beta * bias) + product  # 0 hides even a NaN


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        raise CannotFuse("an embedding's scale_grad_by_freq is not known")
    index, grad = index.ravel(), grad.reshape(index.numel(), -1)
    grad = grad if padding < 0 else torch.where(index[:, None] == padding, 0, grad)
    return grad.new_zeros(rows, grad.shape[1]).index_add_(0, index, grad)


def _layer_norm(x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float) -> Gradients:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    return _affine(centred * scale, weight, bias), mean, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sizes, mean: Tensor, scale: Tensor, weight: Any, bias: Any, wanted: Sequence[bool]
) -> Gradients:
    axes, normal, inner = list(range(-len(shape), 0)), (x - mean) * scale, _affine(grad, weight, None)
    along = normal * (inner * normal).mean(axes, keepdim=True)
    return (
        (inner - inner.mean(axes, keepdim=True) - along) * scale if wanted[0] else None,
        (grad * normal).sum_to_size(shape) if wanted[1] else None,
        grad.sum_to_size(shape) if wanted[2] else None,
    )


def _variance(
    x: Tensor, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    total = (centred * centred).sum(dim, keepdim)
    return total / max(x.numel() // total.numel() - (1 if correction is None else correction), 0)


def _pad(x: Tensor, widths: Sizes, value: float = 0) -> Tensor:
    for axis, before, after in zip(reversed(range(x.dim())), widths[::2], widths[1::2], strict=False):
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        edges = [x.new_full((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]), value) for n in (before, after)]
        x = torch.cat([edges[0], x, edges[1]], axis)
    return x


def _around(x: Tensor, padding: Sizes, sign: int = 1, value: float = 0) -> Tensor:
    return _pad(x, [sign * width for width in reversed(padding) for _ in range(2)], value) if any(padding) else x


def _slice_backward(grad: Tensor, shape: Sizes, dim: int, start: int, end: int, step: int) -> Tensor:
    whole = grad.new_zeros(shape)
    torch.ops.aten.slice(whole, dim, start, end, step).copy_(grad)
    return whole


def _select_backward(grad: Tensor, shape: Sizes, dim: int, index: int) -> Tensor:
    index %= shape[dim]
    return _slice_backward(grad.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _each(sizes: Sizes, rank: int) -> Sizes:
    return list(sizes) * (rank // len(sizes))


def _windows(x: Tensor, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """A view [sample, channel, *place in the window, *window]."""
    rank = len(kernel)
    for axis, (size, step, gap) in enumerate(zip(kernel, _each(stride, rank), _each(dilation, rank), strict=True)):
        x = x.unfold(2 + axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))


def _from_windows(parts: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Tensor:
    """The sum, for each element of `x`, of the `parts` of all the windows that it is in."""
    padding = _each(padding, len(kernel))
    total = x.new_zeros(*x.shape[:2], *(size + 2 * width for size, width in zip(x.shape[2:], padding, strict=True)))
    windows = _windows(total, kernel, stride, dilation)
    parts = parts.reshape(windows.shape)
    for place in itertools.product(*map(range, kernel)):
        index: Any = (slice(None), slice(None), *place)
        windows[index].add_(parts[index])
    return _around(total, padding, sign=-1)


def _columns(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Tensor:
    """[sample, group, channel and place in the window, *window]"""
    windows = _windows(_around(x, _each(padding, len(kernel))), kernel, stride, dilation)
    return windows.reshape(len(x), groups, -1, *windows.shape[-len(kernel) :])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        raise CannotFuse("a transposed convolution is not known")
    columns = _columns(x, weight.shape[2:], stride, padding, dilation, groups)
    result = weight.reshape(groups, len(weight) // groups, -1) @ columns.flatten(3)
    return _affine(result.flatten(1, 2), None, None if bias is None else bias[:, None]).unflatten(2, columns.shape[3:])


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Gradients:
    stride, padding, dilation, _, _, groups, wanted = options
    geometry = weight.shape[2:], stride, padding, dilation
    grad, matrices = (
        grad.reshape(len(x), groups, len(weight) // groups, -1),
        weight.flatten(1).unflatten(0, (groups, -1)),
    )
    return (
        _from_windows(matrices.mT @ grad, x, *geometry) if wanted[0] else None,
        (grad @ _columns(x, *geometry, groups).flatten(3).mT).sum(0).reshape(weight.shape) if wanted[1] else None,
        grad.sum((0, 3)).ravel() if wanted[2] else None,
    )


def _pool_windows(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, outside: float) -> Tensor:
    """[sample, channel, place in the window, row, column]"""
    padded = _around(x, _each(padding, 2), value=outside)
    return _windows(padded, _each(kernel, 2), stride or kernel, dilation).flatten(2, 3)


def _max_pool(
    x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil: bool = False
) -> Any:
    if ceil or x.dim() != 4:
        return NotImplemented
    best, chosen = _pool_windows(x, kernel, stride, padding, dilation, -math.inf).max(2, keepdim=True)
    numbers = torch.arange(x[0, 0].numel(), device=x.device).view(1, 1, *x.shape[2:])
    numbers = _pool_windows(numbers, kernel, stride, padding, dilation, 0).expand(*x.shape[:2], -1, -1, -1)
    return best[:, :, 0], numbers.gather(2, chosen)[:, :, 0]


def _max_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return x.new_zeros(x.shape).flatten(2).scatter_add_(2, options[-1].flatten(2), grad.flatten(2)).view(x.shape)


def _average_pool(x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), *options: Any) -> Any:
    if options != (False, True, None)[: len(options)] or x.dim() != 4:  # each window must have the same divisor
        return NotImplemented
    return _pool_windows(x, kernel, stride, padding, [1], 0).mean(2)


def _average_pool_backward(grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *_: Any) -> Tensor:
    kernel = _each(kernel, 2)
    shares = (grad / math.prod(kernel))[:, :, None, None].expand(-1, -1, *kernel, -1, -1)
    return _from_windows(shares, x, kernel, stride or kernel, padding, [1])


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    below = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return grad * torch.where(x <= 0, below * input_scale, scale)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """Twice the share of `x` that passes, less one."""
    if approximate == "none":
        return (x * math.sqrt(0.5)).erf()
    return (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh()


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    slope = (-0.5 * x * x).exp() if approximate == "none" else (1 - gate * gate) * (1 + 3 * 0.044715 * x * x)
    return grad * 0.5 * (1 + gate + x * slope * math.sqrt(2 / math.pi))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _softplus(x).tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


LAYERS: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "baddbmm": _addmm,
    "embedding": lambda table, index, *_: table.index_select(0, index.ravel()).view(*index.shape, -1),
    "embedding_dense_backward": _embedding_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "constant_pad_nd": _pad,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "avg_pool2d": _average_pool,
    "avg_pool2d_backward": _average_pool_backward,
    "threshold_backward": lambda grad, x, threshold: torch.where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: torch.where(x > 0, grad, grad * slope),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "hardtanh_backward": lambda grad, x, low, high: torch.where((x <= low) | (x >= high), 0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu": lambda x: x * x.sigmoid(),
    "silu_backward": _silu_backward,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate="none": 0.5 * x * (1 + _gelu_gate(x, approximate)),
    "gelu_backward": _gelu_backward,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "hardswish_backward": lambda grad, x: torch.where(x <= -3, 0, torch.where(x < 3, grad * (x / 3 + 0.5), grad)),
    "_prelu_kernel": lambda x, slope: torch.where(x > 0, x, x * slope),
    "_prelu_kernel_backward": lambda grad, x, slope: (grad.where(x > 0, grad * slope), torch.where(x > 0, 0, grad * x)),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, top: torch.where(x * beta > top, grad, grad * (x * beta).sigmoid()),
    "mish": lambda x: x * _softplus(x).tanh(),
    "mish_backward": _mish_backward,
    "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - (grad * y).sum(dim, keepdim=True)),
    "_log_softmax_backward_data": lambda grad, y, dim, _: grad - y.exp() * grad.sum(dim, keepdim=True),
}
