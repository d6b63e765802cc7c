"""Refuses a step that combines a learner's environments in a way that a recording of one environment cannot show.

A kernel lets each lane write to a shared tensor by index, as `accumulate` does. A write to whole rows is done once per
learner. If its value comes from the lanes, then the tensor code has summed over them, and the kernel would not.
"""

from typing import Any

from torch import Tensor

from torchtd.engines.fused.record.tape import address, tensors_in
from torchtd.engines.purity import OperatorMode
from torchtd.errors import CannotFuse
from torchtd.ops.state import State

BY_INDEX = frozenset({"scatter_", "scatter_add_", "index_put_"})


class SharedWrites(OperatorMode):
    """Follows which of the lanes' own tensors each value is computed from. Tensors go by their storage's address."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._shared = {address(slot.tensor) for slot in state.slots if slot.per_learner}
        self._sources = {address(slot.tensor): {address(slot.tensor)} for slot in state.slots if not slot.per_learner}
        self._written: set[int] = set()
        self._reach_whole_rows: set[int] = set()
        self._kept: list[Tensor] = []  # so that no address is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = set(map(address, tensors_in([*args, *kwargs.values()])))
        sources = set[int]().union(*(self._sources.get(place, ()) for place in inputs))
        for output in tensors_in([result]):
            self._kept.append(output)
            place = address(output)
            if not output.numel() or (place in inputs and not func._schema.is_mutable):  # nothing, or a view
                continue
            self._written.add(place)
            if place not in self._shared:
                self._sources[place] = sources
            elif func.overloadpacket.__name__ not in BY_INDEX:
                self._reach_whole_rows |= sources
        return result

    def check(self) -> None:
        if self._reach_whole_rows & self._written:  # a tensor that no step writes to is a setting, alike in all lanes
            raise CannotFuse("the step sums over the envs that share its weights in one operator, as a gradient does")
