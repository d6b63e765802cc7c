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
    """The trace of λ = 0, which keeps nothing from one step to the next."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._marks: list[tuple[Tensor, Tensor | None]] = []

    def mark(self, obs: Tensor, action: Tensor | None = None) -> None:
        self._marks.append((obs, action))

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        while self._marks:
            self._weights.add(*self._marks.pop(0), by=by)

    def cut(self, where: Tensor) -> None:
        pass


class DecayingTrace:
    """Keeps z for each entry. Under update="episode" it also keeps the increment earned so far, as `Weights` does."""

    def __init__(self, weights: Weights, replacing: bool) -> None:
        self._weights, self._replacing = weights, replacing
        self._deferred = weights.update == "episode"
        self._entries = new_entries(weights.state, weights.size, 2 + weights.state.shared if self._deferred else 1)
        self._resolution = torch.finfo(weights.state.dtype).eps / 2

    def mark(self, obs: Tensor, action: Tensor | None = None) -> None:
        def marked(z: Tensor, *rest: Tensor) -> list[Tensor]:
            return [torch.ones_like(z) if self._replacing else z + 1, *rest[:1], *map(torch.ones_like, rest[1:])]

        for entry in self._weights.index(obs, action).unbind(1):
            self._entries.visit(entry, marked)

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        amount, factor = self._weights.column(by), self._weights.column(decay)

        def decayed(z: Tensor) -> list[Tensor]:
            z = z * factor
            return [torch.where(z.abs() < self._resolution, 0, z)]

        def earn(index: Tensor, live: Tensor, z: Tensor, pending: Tensor, *hit: Tensor) -> list[Tensor]:
            return [*decayed(z), torch.where(z != 0, pending + amount * z, pending), *hit]

        if self._deferred:
            self._entries.each(earn)
        else:
            self._weights.add_each(self._entries, lambda _, z: (amount * z, z.abs().clamp(max=1)), decayed)

    def cut(self, where: Tensor) -> None:
        if self._deferred:
            self._entries.each(lambda index, live, z, *rest: [torch.zeros_like(z), *rest], where)
        else:
            self._entries.clear(where)

    def end_episode(self, done: Tensor) -> None:
        if self._deferred:
            self._weights.add_each(self._entries, lambda _, z, pending, *hit: (pending, 1.0), zeroed, done)
        else:
            self._entries.clear(done)
