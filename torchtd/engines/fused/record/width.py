"""Ends a recording in lanes as soon as the step proves too wide for that form."""

from collections.abc import Sequence

from torch import Tensor

from torchtd.engines.fused.record.tape import LANES, REGISTER_LIMIT, UNROLL_LIMIT, address
from torchtd.ops.state import State

BY_INDEX = frozenset({"gather", "index", "index_select", "scatter", "scatter_add", "index_put", "index_add"})


class TooWide(Exception):
    pass


class Width:
    """Looks for an array of the state that has over `widest` elements per lane, and that every step goes through.

    Those are what the lane form is slow at: it loads and stores them one lane at a time. A table is no such array,
    since a step only indexes it.
    """

    def __init__(self, state: State, widest: int) -> None:
        self._state = state
        self._wide = {address(slot.tensor) for slot in state.slots if slot.tensor.numel() > LANES * widest}

    def note(self, name: str, operands: Sequence[Tensor], in_branch: bool) -> None:
        if self._state.envs > 1:  # the rows are those of a minibatch, which lanes would take one by one
            raise TooWide
        for tensor in operands[1:] if name in BY_INDEX else operands:
            goes_through = tensor.numel() > LANES * REGISTER_LIMIT and address(tensor) in self._wide and not in_branch
            if goes_through or tensor.numel() > LANES * UNROLL_LIMIT:
                raise TooWide
