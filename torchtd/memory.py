"""What a rule may keep besides its values."""

import torch
from torch import Tensor

from torchtd.entries import Entries, new_entries
from torchtd.features import Table
from torchtd.settings import check_choice
from torchtd.state import State, Variable
from torchtd.traces import DecayingTrace, OneStepTrace, Trace
from torchtd.weights import Weights

TRACES = ("accumulating", "replacing")


class Totals:
    """A 64-bit sum for each weight, over all of a learner's environments."""

    def __init__(self, state: State, size: int, dtype: torch.dtype) -> None:
        self._state, self.flat = state, state.zeros(size, dtype=dtype, per_learner=True)

    def at(self, index: Tensor) -> Tensor:
        return self._state.gather(self.flat, index)

    def add(self, index: Tensor, amount: Tensor, live: Tensor) -> None:
        amount = torch.where(live, amount, 0).to(self.flat.dtype)
        self._state.accumulate(self.flat, index, amount)


class Memory:
    """Handed to `Rule.memory`. What it makes is batched, shared, saved and stopped along with the values."""

    def __init__(self, values: Weights) -> None:
        self.values = values
        self.tabular = isinstance(values.features, Table)
        self.episodic: list[Weights | DecayingTrace] = [values]

    def weights(self, init: float = 0.0, per_action: bool = True) -> Weights:
        """Another array like the values. With `per_action=False` it has no action axis."""
        like = self.values
        made = Weights(like.state, like.features, like.count, like.actions * per_action, init, like.update)
        made.allowed = like.allowed
        self.episodic.append(made)
        return made

    def trace(self, kind: str = "accumulating", of: Weights | None = None) -> Trace:
        """An eligibility trace for the values, or for the weights `of`."""
        check_choice("trace", kind, TRACES)
        made = DecayingTrace(of or self.values, replacing=kind == "replacing")
        self.episodic.append(made)
        return made

    def one_step_trace(self) -> Trace:
        """A trace for the values that forgets everything after each update, and costs nothing."""
        return OneStepTrace(self.values)

    def entries(self, columns: int) -> Entries:
        """For each environment, `columns` numbers for each weight that it has touched."""
        return new_entries(self.values.state, self.values.size, columns)

    def totals(self, whole: bool) -> Totals:
        state = self.values.state
        return Totals(state, self.values.size, torch.int64 if whole else state.wide)

    def variable(self, init: float = 0.0, *shape: int) -> Variable:
        """A number, or an array of `shape`, for each environment. An int gives int64."""
        state = self.values.state
        dtype = state.dtype if isinstance(init, float) else None
        return Variable(state, torch.full((state.lanes, *shape), init, dtype=dtype, device=state.device))

    def end_episode(self, done: Tensor) -> None:
        for part in self.episodic:
            part.end_episode(done)
