"""Eligibility traces. Each belongs to one array of weights, and is cleared when its episode ends."""

from typing import Protocol

import torch
from torch import Tensor

from torchtd.entries import new_entries
from torchtd.weights import Weights, zeroed


class Trace(Protocol):
    def mark(self, obs: Tensor, action: Tensor | None = None) -> None:
        """Make the active weights eligible: z += 1, or z = 1 for a replacing trace."""

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        """w += by * z, and then z *= decay."""

    def cut(self, where: Tensor) -> None:
        """z = 0 for the environments in `where`."""


class OneStepTrace:
    """The trace of λ = 0, which needs no memory."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def mark(self, obs: Tensor, action: Tensor | None = None) -> None:
        self._marked = obs, action

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        self._weights.add(*self._marked, by=by)

    def cut(self, where: Tensor) -> None:
        pass


class DecayingTrace:
    """Keeps z for each entry and, under update="episode", the increment that it has earned so far."""

    def __init__(self, weights: Weights, replacing: bool) -> None:
        self._weights, self._replacing = weights, replacing
        self._deferred = weights.update == "episode"
        self._entries = new_entries(weights.state, weights.size, 1 + self._deferred)
        self._resolution = torch.finfo(weights.state.dtype).eps / 2

    def mark(self, obs: Tensor, action: Tensor | None = None) -> None:
        for entry in self._weights.index(obs, action).unbind(1):
            self._entries.visit(entry, lambda z, *rest: [torch.ones_like(z) if self._replacing else z + 1, *rest])

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        amount, factor = self._weights.column(by), self._weights.column(decay)

        def decayed(z: Tensor) -> Tensor:
            z = z * factor
            return torch.where(z.abs() < self._resolution, 0, z)

        def earned(z: Tensor, pending: Tensor) -> Tensor:
            return torch.where(z != 0, pending + amount * z, pending)

        if self._deferred:
            self._entries.each(lambda index, live, z, pending: [decayed(z), earned(z, pending)])
        else:
            self._weights.add_each(
                self._entries, lambda _, z: (amount * z, z.abs().clamp(max=1)), lambda z: [decayed(z)]
            )

    def cut(self, where: Tensor) -> None:
        if self._deferred:
            self._entries.each(lambda index, live, z, pending: [torch.zeros_like(z), pending], where)
        else:
            self._entries.clear(where)

    def end_episode(self, done: Tensor) -> None:
        if self._deferred:
            self._weights.add_each(
                self._entries, lambda _, z, pending: (pending, (pending != 0).to(z.dtype)), zeroed, done
            )
        else:
            self._entries.clear(done)
