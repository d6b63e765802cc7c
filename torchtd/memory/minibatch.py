"""Learning from several samples at once, with the weights and the code that serve environments."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from torchtd.memory.weights import Weights
from torchtd.ops.state import State

T = TypeVar("T")


class Minibatch:
    """`size` samples for each learner. Those of a learner are adjacent rows."""

    def __init__(self, state: State, size: int, arrays: Sequence[Weights]) -> None:
        self._state, self.size, self._arrays = state, size, arrays

    def spread(self, value: T) -> T:
        """A tensor or a component's settings with a row per sample, taken from each learner's first environment."""
        return self._state.spread(value, self.size)

    @contextlib.contextmanager
    def of(self, lanes: Tensor | None = None) -> Iterator[None]:
        """Within the block, weights are read with a row per sample, and `add` adds the mean over the samples.

        Only the learners that have an environment among `lanes` change.
        """
        features = [array.features for array in self._arrays]
        for array in self._arrays:
            array.features = self.spread(array.features)
        try:
            with self._state.regrouped(self.size, self._state.masked(lanes)):
                yield
        finally:
            for array, own in zip(self._arrays, features, strict=True):
                array.features = own
