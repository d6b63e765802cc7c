"""Runs a step once on two lanes, and records what each tensor operator does to each element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtd import primitives
from torchtd.engines.base import Steppable
from torchtd.engines.fused.decompositions import DECOMPOSITIONS
from torchtd.engines.fused.escapes import Escapes
from torchtd.engines.fused.lowering import IGNORES_VALUES, Call, lowering_for, tensors_in
from torchtd.engines.fused.program import INT32, LANES, ListArrays, Loop, Program, Value
from torchtd.engines.fused.shadow import Shadows, each
from torchtd.engines.watching import OperatorMode, python_unchanged
from torchtd.errors import CannotFuse


class Trace(NamedTuple):
    program: Program
    constants: list[Tensor]  # the program's arrays after those of the state
    running: int  # the array that says whether a lane is running


def trace(batch: Steppable) -> Trace:
    """Record one step of a batch of LANES learners with one environment each."""
    program = Program()
    shadows = Shadows(program, batch.state)
    batch.state.on_cuda = False  # a kernel has its own ways to accumulate
    token = primitives.twin.set(_Twins(shadows))
    try:
        with np.errstate(all="ignore"), python_unchanged(batch), Escapes(shadows), _Operators(shadows):
            batch.step()
    finally:
        primitives.twin.reset(token)
    shadows.finish()
    running = next(array for array, slot in enumerate(batch.state.slots) if slot.tensor is batch.running)
    return Trace(program, shadows.constants, running)


class _Operators(OperatorMode):
    def __init__(self, shadows: Shadows) -> None:
        super().__init__()
        self._shadows = shadows

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shadows, kwargs = self._shadows, kwargs or {}
        if _is_composite(func):  # autograd has expanded these, except inside a decomposition
            with self:
                return func.decompose(*args, **kwargs)
        name, in_place, is_view, is_random = _describe(func)
        if is_view:
            result = func(*args, **kwargs)
            if name == "lift_fresh":
                shadows.own(result)
            return result
        if is_random:
            raise CannotFuse(f"{func} draws from torch's global generator: use the noise that the step is given")
        target = kwargs.get("out", args[0] if in_place else None)
        if isinstance(target, Tensor) and target.numel() and not shadows.may_change(target):
            raise CannotFuse(f"{func} changes a tensor that is not part of the learner's state")
        traced = name not in IGNORES_VALUES and any(map(shadows.is_traced, tensors_in([*args, *kwargs.values()])))
        if traced and name in DECOMPOSITIONS and target is None:
            with self:
                return DECOMPOSITIONS[name](*args, **kwargs)
        lower = lowering_for(func, name) if traced else None
        if lower and isinstance(target, Tensor):
            shadows.freeze(target)
        call = Call(shadows, func, name, args, kwargs, in_place)
        result = call.result = func(*args, **kwargs)
        outputs = tensors_in([result])
        for output in outputs:
            shadows.own(output)
        if lower and outputs[0].numel():
            shadows.program.operator += 1
            try:
                for output, values in zip(outputs, lower(call), strict=False):
                    shadows.write(output, values)
            except CannotFuse as error:
                raise CannotFuse(f"in {func}, {error}") from None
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
    """The fused side of `primitives`."""

    def __init__(self, shadows: Shadows) -> None:
        self._shadows, self._program = shadows, shadows.program

    def when(self, mask: Tensor, block: Callable[[Tensor], None]) -> None:
        masks = self._shadows.read(mask)
        if any(self._program.constant(lane) != 0 for lane in masks):
            with self._shadows.inside("when", masks):
                block(mask)

    def repeat(self, count: Tensor, block: primitives.Round, rare: bool, most: int | None) -> None:
        counts = each(lambda value: value.to(INT32), self._shadows.read(count))
        with self._shadows.inside("repeat", counts, Loop(rare, most)) as opener:
            rounds = np.array([self._program.op("round", INT32, detail=opener.number, lane=n) for n in range(LANES)])
            block(self._tensor(rounds, count.dtype), self._tensor(each(Value.__lt__, rounds, counts), torch.bool))

    def make_room(self, length: Tensor, tensors: Sequence[Tensor]) -> None:
        first, *others = (self._shadows.pointer(tensor).array for tensor in tensors)
        arrays = ListArrays(self._shadows.pointer(length).array, first, tuple(others))
        for lane, value in enumerate(self._shadows.read(length)[:, 0]):
            self._program.effect("room", value + 1, detail=arrays, lane=lane)

    def in_range(self, index: Tensor, size: int, message: str) -> Tensor:
        values = each(lambda value: self._program.bound(value, size, message), self._shadows.read(index))
        return self._tensor(values, index.dtype)

    def find(self, lists: primitives.Lists, key: Tensor, where: Tensor) -> Tensor:
        arrays = self._arrays(lists)
        pairs = enumerate(zip(self._shadows.read(key), self._shadows.read(where), strict=True))
        found = [
            self._program.effect("find", key.to(INT32), mask, detail=arrays, lane=lane) for lane, (key, mask) in pairs
        ]
        self._changed(lists)
        return self._tensor(np.array(found), torch.int64)

    def each(self, lists: primitives.Lists, update: primitives.EntryUpdate, where: Tensor) -> None:
        program, arrays, shadows = self._program, self._arrays(lists), self._shadows
        tensors = [lists.keys, *lists.columns]
        with shadows.inside("each", shadows.read(where), arrays) as opener:
            cursor, kept = (
                [program.op(kind, INT32, detail=opener.number, lane=lane) for lane in range(LANES)]
                for kind in ("cursor", "kept")
            )
            keys, *old = (shadows.pointer(tensor).read_rows(cursor) for tensor in tensors)
            for key in keys:
                program.assume_below(key, lists.size)
            columns = [self._tensor(column[:, None], lists.columns[0].dtype) for column in old]
            new = update(self._tensor(keys[:, None], torch.int64), where.new_ones(LANES, 1), *columns)
            new = [column.to(lists.columns[0].dtype) for column in new]
            for tensor, values in zip(tensors, [keys, *(shadows.read(column)[:, 0] for column in new)], strict=True):
                shadows.pointer(tensor).write_rows(kept, values)
            for lane, stays in enumerate(shadows.read(primitives.any_nonzero(new))[:, 0]):
                program.effect("keep", stays, lane=lane)
        self._changed(lists)

    def _arrays(self, lists: primitives.Lists) -> ListArrays:
        length, keys, *columns = (self._shadows.pointer(t).array for t in (lists.length, lists.keys, *lists.columns))
        return ListArrays(length, keys, tuple(columns), lists.size)

    def _changed(self, lists: primitives.Lists) -> None:
        for tensor in lists.length, lists.keys, *lists.columns:
            self._shadows.pointer(tensor).invalidate()

    def _tensor(self, values: np.ndarray, dtype: torch.dtype) -> Tensor:
        """A tensor that stands for `values`. Its zeros are a valid index of anything."""
        tensor = torch.zeros(values.shape, dtype=dtype, device=self._shadows.device)
        self._shadows.write(tensor, values)
        return tensor
