"""Eligibility traces. Each belongs to one array of weights, and is cleared when its episode ends."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtd.entries import new_entries
from torchtd.ops.primitives import ordered_sum
from torchtd.weights import DenseWeights, SparseWeights, Weights, zeroed

KINDS = ("accumulating", "replacing", "clearing")


class Trace:
    def mark(self, obs: Tensor, action: Tensor | None = None, by: Tensor | float = 1.0) -> None:
        """z += by * gradient. A replacing trace sets the active weights' z to `by`.

        A clearing trace also sets to 0 that of the same features' other actions.
        """
        raise NotImplementedError

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        """w += by * z, and then z *= decay."""
        raise NotImplementedError

    def scale(self, factor: Tensor) -> None:
        """z *= factor."""
        raise NotImplementedError

    def cut(self, where: Tensor) -> None:
        """z = 0 for the environments in `where`."""
        raise NotImplementedError

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """z · gradient."""
        raise NotImplementedError

    def each(self, use: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        """Call `use(places in the weights, z, live)`, all [env, k]. It must change nothing where `live` is false."""
        raise NotImplementedError

    def end_episode(self, done: Tensor) -> None:
        self.cut(done)


class OneStepTrace(Trace):
    """The trace of λ = 0, which keeps nothing from one step to the next. It is scaled or cut only before its marks."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._marks: list[tuple[Tensor, Tensor | None, Tensor | float]] = []

    def mark(self, obs: Tensor, action: Tensor | None = None, by: Tensor | float = 1.0) -> None:
        self._marks.append((obs, action, by))

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        while self._marks:
            obs, action, z = self._marks.pop(0)
            self._weights.add(obs, action, by=by * z, hit=_hit(z) if isinstance(z, Tensor) else min(abs(z), 1.0))

    def scale(self, factor: Tensor) -> None:
        pass

    def cut(self, where: Tensor) -> None:
        pass


class SparseTrace(Trace):
    """Keeps z for each entry. Under update="episode" it also keeps the increment earned so far, as the weights do."""

    def __init__(self, weights: SparseWeights, kind: str, active: int) -> None:
        self._weights, self._kind = weights, kind
        self._deferred = weights.update == "episode"
        columns = 2 + weights.state.shared if self._deferred else 1
        self._entries = new_entries(weights.state, weights.size, columns, active)
        self._resolution = torch.finfo(weights.state.dtype).eps / 2

    def mark(self, obs: Tensor, action: Tensor | None = None, by: Tensor | float = 1.0) -> None:
        weights, amount = self._weights, self._weights.column(by)

        def marked(z: Tensor, *rest: Tensor) -> list[Tensor]:
            z = z + amount if self._kind == "accumulating" else amount.expand_as(z)
            return [z, *rest[:1], *map(torch.ones_like, rest[1:])]

        for other in range(weights.actions if self._kind == "clearing" and action is not None else 0):
            for entry in weights.index(obs, torch.full_like(action, other)).unbind(1):  # type: ignore[arg-type]
                self._entries.visit(entry, _without_z)
        for entry in weights.visit(obs, action).unbind(1):
            self._entries.visit(entry, marked)

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        amount, factor = self._weights.column(by), self._weights.column(decay)

        def decayed(z: Tensor) -> list[Tensor]:
            return [self._scaled(z, factor)]

        def earn(index: Tensor, live: Tensor, z: Tensor, pending: Tensor, *hit: Tensor) -> list[Tensor]:
            return [*decayed(z), torch.where(z != 0, pending + amount * z, pending), *hit]

        if self._deferred:
            self._entries.each(earn)
        else:
            self._weights.add_each(self._entries, lambda _, z: (amount * z, _hit(z)), decayed)

    def scale(self, factor: Tensor) -> None:
        column = self._weights.column(factor)
        self._entries.each(lambda index, live, z, *rest: [self._scaled(z, column), *rest], factor != 1)

    def cut(self, where: Tensor) -> None:
        if self._deferred:
            self._entries.each(lambda index, live, *columns: _without_z(*columns), where)
        else:
            self._entries.clear(where)

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        entries = self._weights.index(obs, action).unbind(1)
        return ordered_sum(torch.cat([self._entries.at(entry)[0] for entry in entries], 1))

    def each(self, use: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        def used(index: Tensor, live: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
            use(index, columns[0], live)
            return columns

        self._entries.each(used)

    def end_episode(self, done: Tensor) -> None:
        if self._deferred:
            self._weights.add_each(self._entries, lambda _, z, pending, *hit: (pending, 1.0), zeroed, done)
        else:
            self._entries.clear(done)

    def _scaled(self, z: Tensor, factor: Tensor) -> Tensor:
        z = z * factor
        return torch.where(z.abs() < self._resolution, 0, z)


class DenseTrace(Trace):
    """Keeps z for every weight."""

    def __init__(self, weights: DenseWeights, kind: str) -> None:
        self._weights, self._kind, self._z = weights, kind, weights.like_gradient()
        info = torch.finfo(weights.state.dtype)
        self._negligible = info.tiny / info.eps  # smaller numbers lead to subnormal ones, which are slow

    def mark(self, obs: Tensor, action: Tensor | None = None, by: Tensor | float = 1.0) -> None:
        weights, z = self._weights, self._z.get()
        gradient = weights.gradient(obs, action)
        if self._kind != "accumulating":
            active = (gradient != 0).view(len(z), weights.count, -1)
            replaced = active.any(2, keepdim=True).expand_as(active) if self._kind == "clearing" else active
            z = torch.where(replaced.reshape(z.shape), 0, z)
        self._z.set(z + weights.column(by) * gradient)

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        self._weights.move(self._weights.column(by) * self._z.get())
        self.scale(decay)

    def scale(self, factor: Tensor | float) -> None:
        z = self._z.get() * self._weights.column(factor)
        self._z.set(torch.where(z.abs() < self._negligible, 0, z))

    def cut(self, where: Tensor) -> None:
        self._z.set(0, where)

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        return (self._z.get() * self._weights.gradient(obs, action)).sum(1)

    def each(self, use: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        z = self._z.get()
        use(self._weights.every, z, self._weights.state.masked(torch.ones_like(z[:, 0], dtype=torch.bool))[:, None])


def _hit(z: Tensor) -> Tensor:
    return z.abs().clamp(max=1)


def _without_z(z: Tensor, *rest: Tensor) -> list[Tensor]:
    return [torch.zeros_like(z), *rest]
