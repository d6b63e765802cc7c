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
from torchtd.engines.fused.lower.arguments import Arguments, known
from torchtd.engines.fused.lower.shadow import Shadows, map_values
from torchtd.engines.fused.record.tape import tensors_in
from torchtd.errors import CannotFuse


@dataclasses.dataclass
class Call(Arguments):
    """An operator, and the shadows of its tensors."""

    shadows: Shadows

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


def _elementwise(call: Call) -> Sequence[np.ndarray]:
    options = {
        name: option if option is None or isinstance(option, str) else call.values(option, call.working_dtype).item()
        for name, option in call.options.items()
    }
    operands = [
        None if operand is None else call.values(operand, call.operand_dtype(place))
        for place, operand in enumerate(call.args)
    ]
    return [map_values(functools.partial(call.scalar_function, **options), *operands)]


def _axes_and_values(call: Call) -> tuple[list[int], np.ndarray]:
    values = call.values(call.args[0], call.result.dtype if call.name in scalar_ops.IN_RESULT_DTYPE else None)
    if not values.size:
        raise CannotFuse("the tensor is empty")
    values = np.atleast_1d(values)
    return call.axes(values.ndim), values


def _reduce(call: Call) -> Sequence[np.ndarray]:
    axes, values = _axes_and_values(call)
    reduced = scalar_ops.along(scalar_ops.REDUCTIONS[call.name], values, axes)
    return [reduced[..., place].reshape(output.shape) for place, output in enumerate(tensors_in([call.result]))]


def _scan(call: Call) -> Sequence[np.ndarray]:
    axes, values = _axes_and_values(call)
    return [
        np.moveaxis(scalar_ops.along(scalar_ops.SCANS[call.name], values, axes), -1, axes[0]).reshape(call.result.shape)
    ]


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
    indices = [None if index is None else call.values(index) for index in call.indices()]
    return indexing.advanced(call.args[0].shape, indices)


def _index_put(call: Call) -> Sequence[np.ndarray]:
    tensor, _, value = call.args[:3]
    if (mask := call.mask()) is not None:
        masks = call.values(mask).reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
        return [map_values(Value.select, masks, call.values(value, tensor.dtype), call.values(tensor))]
    return call.write_at(_indices(call), call.values(value), wrap=True, accumulate=call.named("accumulate", False))


def _scatter(call: Call) -> Sequence[np.ndarray]:
    values, (_, axis, index, _) = call.values(call.scattered()), call.args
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
    "index": lambda call: [call.shadows.read_at(call.args[0], _indices(call), wrap=True)],
    "index_put": _index_put,
    "index_select": _index_select,
    "index_add": _index_add,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter,
}


def lowering_for(func: Any, name: str) -> Lowering:
    return known(LOWERINGS, func, name)
