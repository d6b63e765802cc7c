"""What an operator's arguments mean, whichever form it is lowered to."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchtd.engines.fused.ir.program import Value
from torchtd.engines.fused.lower import scalar_ops
from torchtd.errors import CannotFuse

Lowering = TypeVar("Lowering")


def known(lowerings: dict[str, Lowering], func: Any, name: str) -> Lowering:
    if name not in lowerings or func._overloadname == "decimals":
        raise CannotFuse(f"it has no lowering for {func}")
    return lowerings[name]


@dataclasses.dataclass
class Arguments:
    """The fields are those of an `events.Operator`."""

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

    @property
    def scalar_function(self) -> Callable[..., Value]:
        """What an elementwise operator does to each element."""
        if self.name == "pow" and not isinstance(self.args[1], Tensor):
            return scalar_ops.power_of_number
        return scalar_ops.ELEMENTWISE[self.name]

    @functools.cached_property
    def working_dtype(self) -> torch.dtype:
        """The dtype that an elementwise operator computes in, whatever it returns or writes to."""
        dtype = self.result.dtype
        if "out" in self.kwargs:
            ones = [torch.ones_like(arg) if isinstance(arg, Tensor) else arg for arg in self.args]
            dtype = self.func.overloadpacket(*ones, **self.options).dtype
        if self.name in scalar_ops.MASKS or not (self.in_place or dtype == torch.bool):
            return dtype
        first, *others = (operand for operand in self.args if operand is not None)
        if not others:
            return first.dtype
        return functools.reduce(torch.promote_types, [torch.result_type(first, other) for other in others])

    def operand_dtype(self, place: int) -> torch.dtype:
        return torch.bool if place == scalar_ops.MASKS.get(self.name) else self.working_dtype

    def axes(self, rank: int) -> list[int]:
        """Those that a reduction or a scan goes along."""
        if self.name == "linalg_vector_norm" and self.named("ord", 2) != 2:
            raise CannotFuse("only the Euclidean norm is known")
        dim = self.named("dim")
        return [axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))]

    def indices(self) -> Sequence[Tensor | None]:
        """Those of `index` and `index_put`."""
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in self.args[1]):
            raise CannotFuse("indexing by a mask is not known: use torch.where")
        return self.args[1]

    def mask(self) -> Tensor | None:
        """The mask of a `tensor[mask] = value` that means the same however many elements it picks."""
        tensor, (mask, *others), value = self.args[:3]
        if mask is None or mask.dtype != torch.bool or others or self.named("accumulate", False):
            return None
        return mask if value.numel() == 1 or value.dim() <= tensor.dim() - mask.dim() else None

    def scattered(self) -> Tensor | float:
        """What `scatter` writes."""
        if self.named("reduce") is not None:
            raise CannotFuse("`reduce` is not known")
        _, _, index, source = self.args
        return source[*map(slice, index.shape)] if isinstance(source, Tensor) and source.dim() else source
