"""What a rule may keep besides its values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtd.config.checks import check_choice
from torchtd.errors import SettingError
from torchtd.features import Features, Table
from torchtd.features.base import encode
from torchtd.memory.dense import DenseTrace, DenseWeights
from torchtd.memory.entries import Entries, new_entries
from torchtd.memory.history import Cells, History
from torchtd.memory.shared_table import SharedTable, SharedTableTrace
from torchtd.memory.shares import Origins
from torchtd.memory.sparse import SparseTrace, SparseWeights
from torchtd.memory.traces import KINDS, OneStepTrace, Trace
from torchtd.memory.weights import Layout, Totals, Weights
from torchtd.ops import primitives
from torchtd.ops.state import Variable

Repeat = Callable[[Tensor, Callable[[Tensor], None]], None]


@dataclasses.dataclass(frozen=True)
class Constant(Features):
    """One feature, which is always on."""

    def count(self, n_observations: int | None) -> int:
        return 1

    def active(self, obs: Tensor) -> Tensor:
        return torch.zeros(len(obs), 1, dtype=torch.int64, device=obs.device)


class Memory:
    """Handed to `Rule.memory`. What it makes is batched, shared, saved and stopped along with the values."""

    def __init__(self, values: Weights, observation: Callable[[], Tensor]) -> None:
        self.values, self._state, self.observation = values, values.state, observation
        self.tabular = isinstance(values.features, Table)
        self.episodic: list[Weights | Trace | History] = [values]
        self.estimates: list[Weights] = []  # the other estimates of the values, which start where they do

    def weights(self, init: float = 0.0, per_action: bool = True) -> Weights:
        """Another array over the same features. With `per_action=False` it has no action axis."""
        self.require_linear("this rule has a second array over the features, so it")
        return self._weights(init=init, actions=self.values.actions * per_action, step_sizes=None)

    def more_values(self) -> Weights:
        """Another estimate of the values, with the same start and its own visit counts."""
        self.estimates.append(self._weights())
        return self.estimates[-1]

    def number(self, init: float = 0.0) -> Weights:
        """One weight for each learner, which every observation reads and adds to."""
        return self._weights(features=Constant(), n_features=1, actions=0, init=init, step_sizes=None)

    def trace(self, kind: str = "accumulating", of: Weights | None = None, listed: bool = False) -> Trace:
        """An eligibility trace for the values, or for the weights `of`.

        A `listed` one is for `each` alone, which then skips its zeros.
        """
        check_choice("trace", kind, KINDS)
        weights = of or self.values
        if kind != "accumulating" and not weights.features.binary:
            raise SettingError(
                f"trace={kind!r} needs features that are 0 or 1, and those of {type(weights.features).__name__} "
                "are not: use 'accumulating'"
            )
        if isinstance(weights, DenseWeights):
            return self._episodic(DenseTrace(weights, kind))
        assert isinstance(weights, SparseWeights)
        active = 0 if listed else encode(weights.features, self.observation(), weights.count).shape[1]
        form = SharedTableTrace if isinstance(weights, SharedTable) and not listed else SparseTrace
        return self._episodic(form(weights, kind, active))

    def one_step_trace(self) -> Trace:
        """A trace for the values that forgets everything after each update, and costs nothing."""
        return OneStepTrace(self.values)

    def history(self, longest: int | None = None) -> History:
        """The steps of each environment's present episode, or only the latest `longest`."""
        self.values.origins.has_history = True
        return self._episodic(History(self.values, self.observation(), longest))

    def entries(self, columns: int) -> Entries:
        """For each environment, `columns` numbers for each weight that it has touched."""
        return new_entries(self._state, self.values.size, columns)

    def totals(self, size: int, whole: bool = False) -> Totals:
        return Totals(self._state, size, torch.int64 if whole else self._state.wide)

    def cells(self, size: int, whole: bool = False) -> Cells:
        """An array of zeros for each environment, of any size."""
        return Cells(self._state, size, torch.int32 if whole else self._state.dtype)

    def variable(self, init: float = 0.0, *shape: int) -> Variable:
        """A number, or an array of `shape`, for each environment. An int gives int64."""
        state = self._state
        dtype = state.dtype if isinstance(init, float) else None
        return Variable(state, torch.full((state.lanes, *shape), init, dtype=dtype, device=state.device))

    def loop(self, most: int | None = None, rare: bool = False) -> Repeat:
        """A function `repeat(count, block)`, which calls `block(number)` for each number below an environment's count.

        An environment whose count is used up changes nothing. Only what this memory made carries over between rounds.
        `most` is a bound on the count, and `rare` says that it is 0 at most steps.
        """
        state = self._state

        def repeat(count: Tensor, block: Callable[[Tensor], None]) -> None:
            def one_round(number: Tensor, going: Tensor) -> None:
                state.active = going
                block(number)

            outer, count = state.active, count.int()
            primitives.repeat(count if outer is None else torch.where(outer, count, 0), one_round, rare, most)
            state.active = outer

        return repeat

    def require_linear(self, what: str) -> None:
        if not self.values.features.linear:
            raise SettingError(f"{what} needs values that are linear in the weights, and a Network's are not")

    def begin_step(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> None:
        """Note the visit that the rule is about to learn from."""
        if self._state.shared:
            self.values.origins.note_step(obs, action, next_obs)

    def end_episode(self, done: Tensor) -> None:
        for part in self.episodic:
            part.end_episode(done)

    def _weights(self, **differences: Any) -> Weights:
        return self._episodic(new_weights(self.values.layout._replace(**differences), self.values.origins))

    def _episodic(self, part: Any) -> Any:
        self.episodic.append(part)
        return part


def new_weights(layout: Layout, origins: Origins | None = None) -> Weights:
    form: type[Weights] = SparseWeights if layout.features.sparse else DenseWeights
    if layout.state.shared and isinstance(layout.features, Table):
        form = SharedTable
    return form(layout, origins or Origins())
