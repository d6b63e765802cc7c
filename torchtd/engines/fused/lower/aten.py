"""How each family of tensor operators becomes arrays of scalar values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.engines.fused.ir.program import Value
from torchtd.engines.fused.lower import indexing, scalar_ops
from torchtd.engines.fused.lower.shadow import Shadows, map_values
from torchtd.engines.fused.record.tape import tensors_in
from torchtd.errors import CannotFuse


@dataclasses.dataclass
class Call:
    """An `events.Operator`, and the shadows of its tensors."""

    shadows: Shadows
    func: Any
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    in_place: bool
    result: Any

    @property
    def options(self) -> dict[str, Any]:
        return {name: option for name, option in self.kwargs.items() if name != "out"}

    def named(self, name: str, default: Any = None) -> Any:
        names = [argument.name for argument in self.func._schema.arguments]
        return (dict(zip(names, self.args, strict=False)) | self.kwargs).get(name, default)

    def values(self, operand: Tensor | float, dtype: torch.dtype | None = None) -> np.ndarray:
        if not isinstance(operand, Tensor):
            return np.array(self.shadows.program.const(operand, dtype or self.result.dtype), dtype=object)
        values = self.shadows.read(operand)
        return values if dtype in (None, operand.dtype) else map_values(lambda value: value.to(dtype), values)

    def write_at(
        self, coordinates: Sequence[np.ndarray], values: np.ndarray, wrap: bool, accumulate: bool
    ) -> list[Any]:
        if not self.in_place:
            self.shadows.write(self.result, self.values(self.args[0]))
        self.shadows.write_at(self.result, coordinates, values, wrap, accumulate)
        return []


# A lowering gives the values of each output, or writes them itself.
Lowering = Callable[[Call], Sequence[np.ndarray]]


def _working_dtype(call: Call) -> torch.dtype:
    """The dtype that an elementwise operator computes in, whatever it returns or writes to."""
    dtype = call.result.dtype
    if "out" in call.kwargs:
        ones = [torch.ones_like(arg) if isinstance(arg, Tensor) else arg for arg in call.args]
        dtype = call.func.overloadpacket(*ones, **call.options).dtype
    if call.name in scalar_ops.MASKS or not (call.in_place or dtype == torch.bool):
        return dtype
    first, *others = (operand for operand in call.args if operand is not None)
    if not others:
        return first.dtype
    return functools.reduce(torch.promote_types, [torch.result_type(first, other) for other in others])


def _elementwise(call: Call, function: Callable[..., Value] | None = None) -> Sequence[np.ndarray]:
    mask, dtype = scalar_ops.MASKS.get(call.name), _working_dtype(call)
    options = {
        name: option if option is None or isinstance(option, str) else call.values(option, dtype).item()
        for name, option in call.options.items()
    }
    operands = [
        None if operand is None else call.values(operand, torch.bool if place == mask else dtype)
        for place, operand in enumerate(call.args)
    ]
    return [map_values(functools.partial(function or scalar_ops.ELEMENTWISE[call.name], **options), *operands)]


def _power(call: Call) -> Sequence[np.ndarray]:
    return _elementwise(call, scalar_ops.power if isinstance(call.args[1], Tensor) else scalar_ops.power_of_number)


def _axes_and_values(call: Call) -> tuple[list[int], np.ndarray]:
    values = call.values(call.args[0], call.result.dtype if call.name in scalar_ops.IN_RESULT_DTYPE else None)
    if not values.size:
        raise CannotFuse("the tensor is empty")
    dim, values = call.named("dim"), np.atleast_1d(values)
    return [dim] if isinstance(dim, int) else list(dim or range(values.ndim)), values


def _reduce(call: Call) -> Sequence[np.ndarray]:
    axes, values = _axes_and_values(call)
    reduced = scalar_ops.along(scalar_ops.REDUCTIONS[call.name], values, axes)
    return [reduced[..., place].reshape(output.shape) for place, output in enumerate(tensors_in([call.result]))]


def _scan(call: Call) -> Sequence[np.ndarray]:
    axes, values = _axes_and_values(call)
    return [
        np.moveaxis(scalar_ops.along(scalar_ops.SCANS[call.name], values, axes), -1, axes[0]).reshape(call.result.shape)
    ]


def _norm(call: Call) -> Sequence[np.ndarray]:
    if call.named("ord", 2) != 2:
        raise CannotFuse("only the Euclidean norm is known")
    return _reduce(call)


def _product(call: Call) -> Sequence[np.ndarray]:
    left, right = (call.values(operand) for operand in call.args[-2:])
    if left.size * (right.shape[-1] if right.ndim > 1 else 1) > 4096:
        raise CannotFuse("the product is too large to unroll")
    return [np.asarray(left @ right, dtype=object)]


def _rearrange(call: Call) -> Sequence[np.ndarray]:
    """Operators that only move elements: run them on the elements' numbers to see where each goes."""
    pool: list[Value] = []

    def numbered(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [numbered(part) for part in argument]
        if not isinstance(argument, Tensor):
            return argument
        pool.extend(call.values(argument).ravel())
        return torch.arange(len(pool) - argument.numel(), len(pool), device="cpu").view(argument.shape)

    moved = getattr(torch.ops.aten, call.name)(*numbered(call.args), **call.options)
    return [np.asarray(np.array(pool, dtype=object)[np.array(moved.tolist())], dtype=object)]


def _indices(call: Call) -> list[np.ndarray]:
    indices = call.args[1]
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise CannotFuse("indexing by a mask is not known: use torch.where")
    return indexing.advanced(call.args[0].shape, [None if index is None else call.values(index) for index in indices])


def _fits_any(value: Tensor, tensor: Tensor, mask: Tensor) -> bool:
    """Whether `tensor[mask] = value` means the same however many elements the mask picks."""
    return value.numel() == 1 or value.dim() <= tensor.dim() - mask.dim()


def _index_put(call: Call) -> Sequence[np.ndarray]:
    tensor, (mask, *others), value = call.args[:3]
    accumulate = call.named("accumulate", False)
    by_mask = mask is not None and mask.dtype == torch.bool and not others
    if by_mask and not accumulate and _fits_any(value, tensor, mask):
        masks = call.values(mask).reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
        return [map_values(Value.select, masks, call.values(value, tensor.dtype), call.values(tensor))]
    return call.write_at(_indices(call), call.values(value), wrap=True, accumulate=accumulate)


def _scatter(call: Call) -> Sequence[np.ndarray]:
    if call.named("reduce") is not None:
        raise CannotFuse("`reduce` is not known")
    _, axis, index, source = call.args
    values = call.values(source[*map(slice, index.shape)] if isinstance(source, Tensor) and source.dim() else source)
    return call.write_at(indexing.along_axis(axis, call.values(index)), values, False, call.name == "scatter_add")


def _index_add(call: Call) -> Sequence[np.ndarray]:
    tensor, axis, index, source = call.args
    values = map_values(lambda value: value * call.named("alpha", 1), call.values(source))
    return call.write_at(indexing.selected(tensor.shape, axis, call.values(index)), values, wrap=False, accumulate=True)


def _gather(call: Call) -> Sequence[np.ndarray]:
    tensor, axis, index = call.args[:3]
    return [call.shadows.read_at(tensor, indexing.along_axis(axis, call.values(index)), wrap=False)]


def _index_select(call: Call) -> Sequence[np.ndarray]:
    tensor, axis, index = call.args
    return [call.shadows.read_at(tensor, indexing.selected(tensor.shape, axis, call.values(index)), wrap=False)]


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(scalar_ops.ELEMENTWISE, _elementwise),
    **dict.fromkeys(scalar_ops.REDUCTIONS, _reduce),
    **dict.fromkeys(scalar_ops.SCANS, _scan),
    **dict.fromkeys(("cat", "stack", "flip", "roll", "repeat"), _rearrange),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("clone", "_to_copy"), lambda call: [call.values(call.args[0])]),
    **dict.fromkeys(("copy", "fill"), lambda call: [call.values(call.args[1])]),
    "zero": lambda call: [call.values(0)],
    "pow": _power,
    "linalg_vector_norm": _norm,
    "index": lambda call: [call.shadows.read_at(call.args[0], _indices(call), wrap=True)],
    "index_put": _index_put,
    "index_select": _index_select,
    "index_add": _index_add,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter,
}


def lowering_for(func: Any, name: str) -> Lowering:
    if name not in LOWERINGS or func._overloadname == "decimals":
        raise CannotFuse(f"it has no lowering for {func}")
    return LOWERINGS[name]
