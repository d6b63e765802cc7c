"""Runs a step once on two lanes, and puts its tensor operators and primitives on a tape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtd.engines.base import Steppable
from torchtd.engines.fused.ir.program import LANES
from torchtd.engines.fused.lower.aten import IGNORES_VALUES, lowering_for, tensors_in
from torchtd.engines.fused.lower.shadow import whole_storage
from torchtd.engines.fused.record.decompositions import DECOMPOSITIONS
from torchtd.engines.fused.record.escapes import Escapes
from torchtd.engines.fused.record.tape import Tape
from torchtd.engines.purity import OperatorMode
from torchtd.errors import CannotFuse
from torchtd.ops import primitives


def record(batch: Steppable) -> Tape:
    """One step of a batch of LANES learners with one environment each. The events are named as in `tracer`."""
    tape = Tape(batch.state)
    token = primitives.twin.set(_Twins(tape))
    try:
        with Escapes(tape), _Operators(tape):
            batch.step()
    except CannotFuse as error:
        tape.note("refuse", str(error))  # lowering may find an earlier cause
    finally:
        primitives.twin.reset(token)
    return tape


class _Operators(OperatorMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if _is_composite(func):  # autograd has expanded these, except inside a decomposition
            with self:
                return func.decompose(*args, **kwargs)
        name, in_place, is_view, is_random = _describe(func)
        if is_view:
            result = func(*args, **kwargs)
            return tape.own(result, traced=False) if name == "lift_fresh" else result
        if is_random:
            raise CannotFuse(f"{func} draws from torch's global generator: use the noise that the step is given")
        target = kwargs.get("out", args[0] if in_place else None)
        changes = isinstance(target, Tensor) and target.numel() > 0
        if changes and not tape.may_change(target):
            raise CannotFuse(f"{func} changes a tensor that is not part of the learner's state")
        traced = name not in IGNORES_VALUES and any(map(tape.is_traced, tensors_in([*args, *kwargs.values()])))
        if traced and name in DECOMPOSITIONS and target is None:
            with self:
                return DECOMPOSITIONS[name](*args, **kwargs)
        if traced:
            lowering_for(func, name)  # refuses an unknown operator before it can fail on the example's numbers
        if traced and changes and not tape.is_traced(target):
            before = whole_storage(target).clone()
            tape.note("freeze", tape.own(target, traced=True), before)
        result = func(*args, **kwargs)
        outputs = tensors_in([result])
        traced = traced and outputs[0].numel() > 0
        for output in outputs:
            tape.own(output, traced)
        if traced:
            tape.note("call", func, name, args, kwargs, in_place, result)
        return result


@functools.cache
def _is_composite(func: Any) -> bool:
    return func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@functools.cache
def _describe(func: Any) -> tuple[str, bool, bool, bool]:
    name, schema = func.overloadpacket.__name__, func._schema
    first = schema.arguments[0].alias_info if schema.arguments else None
    in_place = first is not None and first.is_write
    is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
    plain = name if name.endswith("__") else name.removesuffix("_")
    return plain, in_place, is_view, torch.Tag.nondeterministic_seeded in func.tags


class _Twins:
    """The fused side of `primitives`. What they return is zeros, which are a valid index of anything."""

    idles = False

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def accumulate(self, target: Tensor, index: Tensor, amount: Tensor, shared: bool) -> None:
        target.scatter_add_(1, index, amount)  # a kernel has its own ways to keep the order

    def when(self, mask: Tensor, block: Callable[[Tensor], None]) -> None:
        if self._tape.is_traced(mask) or mask.any():
            self._tape.note("when", mask)
            block(mask)
            self._tape.note("end")

    def repeat(self, count: Tensor, block: primitives.Round, rare: bool, most: int | None) -> None:
        number, going = self._blank(count), self._blank(count, torch.bool)
        self._tape.note("repeat", count, rare, most, number, going)
        block(number, going)
        self._tape.note("end")

    def across(self, size: int, block: Callable[[Tensor], None], where: Tensor) -> None:
        self._tape.note("across", size, where, place := self._blank(where[:, None], torch.int64))
        block(place)
        self._tape.note("end")

    def make_room(self, length: Tensor, tensors: Sequence[Tensor]) -> None:
        self._tape.note("make_room", [length, *tensors])

    def in_range(self, index: Tensor, size: int, message: str) -> Tensor:
        self._tape.note("in_range", index, size, message, safe := self._blank(index))
        return safe

    def hashed(self, function: primitives.Hash, number: Tensor, *constants: int) -> Tensor:
        self._tape.note("hashed", function, number, constants, result := self._blank(number))
        return result

    def shortcut(self, general: Tensor, quick: primitives.Shortcut) -> Tensor:
        self._tape.note("shortcut", *quick(), general, either := self._blank(general))
        return either

    def find(self, lists: primitives.Lists, key: Tensor, where: Tensor) -> Tensor:
        place = self._blank(key, torch.int64)
        self._tape.note("find", [lists.length, lists.keys, *lists.columns], lists.size, key, where, place)
        return place

    def each(self, lists: primitives.Lists, update: primitives.EntryUpdate, where: Tensor) -> None:
        keys, old = self._blank(lists.length, torch.int64), [self._blank(column[:, :1]) for column in lists.columns]
        self._tape.note("each", [lists.length, lists.keys, *lists.columns], lists.size, where, [keys, *old])
        new = [column.to(old[0].dtype) for column in update(keys, where.new_ones(LANES, 1), *old)]
        self._tape.note("end", new, primitives.any_nonzero(new))

    def _blank(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._tape.own(like.new_zeros(like.shape, dtype=dtype), traced=True)
