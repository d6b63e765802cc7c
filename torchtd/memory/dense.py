"""Weights that all take part in every value, and their trace."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtd.features.base import DenseFeatures, vectors_of
from torchtd.memory.shares import Origins
from torchtd.memory.traces import Trace
from torchtd.memory.weights import NOTHING, Layout, Weights
from torchtd.ops.state import Variable


class DenseWeights(Weights):
    """Weights that all take part in every value: those of dense features, or of a network."""

    features: DenseFeatures

    def __init__(self, layout: Layout, origins: Origins) -> None:
        super().__init__(layout, origins)
        state = self.state
        self.every = torch.arange(self.size, device=state.device).expand(state.lanes, self.size)
        self._pending = self.like_gradient() if self.update == "episode" else None
        if state.shared:
            self._pool = state.zeros(self.size, dtype=state.dtype, per_learner=True)

    def like_gradient(self) -> Variable:
        """Zeros, [env, weight]."""
        state = self.state
        return Variable(state, torch.zeros((), dtype=state.dtype, device=state.device).expand(self.every.shape))

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        values = self._read_all(obs)
        return (values.gather(1, self._checked(action)) if self.actions else values)[:, 0]

    def _add(self, obs: Tensor, action: Tensor | None, amount: Tensor) -> None:
        state = self.state
        if self.features.linear or not state.shared or self._pending is not None:
            self.move(amount * self.gradient(obs, action))
            return
        # A network sums over the environments in its backward pass, and never holds a gradient for each.
        mix = self._only(state.active, amount * self._taken(action)).view(state.learners, state.envs, -1)
        self.flat += self.features.gradient(self.flat, self._by_learner(obs), mix) / state.full_envs

    def gradient(self, obs: Tensor, action: Tensor | None) -> Tensor:
        """Of each environment's value: [env, weight]."""
        state, weights = self.state, self.flat
        if state.shared and not self.features.linear:
            weights = weights.repeat_interleave(state.envs, 0)
        return self.features.gradient(weights, self._vectors(obs)[:, None], self._taken(action)[:, None])

    def terms(self, obs: Tensor, action: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.every, self.gradient(obs, action)

    def move(self, increment: Tensor) -> None:
        """Add each environment's increment, [env, weight]."""
        if self._pending is None:
            self._land(increment, self.state.active)
        else:
            self._pending.set(self._pending.get() + increment)

    def end_episode(self, done: Tensor) -> None:
        if self._pending is not None:
            self._land(self._pending.get(), self.state.masked(done))
            self._pending.set(0, done)

    def _land(self, increment: Tensor, lanes: Tensor | None) -> None:
        state, increment = self.state, self._only(lanes, increment)
        if not state.shared:
            self.increments += increment
            return
        # Summed apart from the weights, beside which one environment's share could round to nothing
        state.accumulate(self._pool, self.every, increment)
        self.flat += self._pool / self._envs[:: state.envs, None]
        self._pool.zero_()

    def _read_all(self, obs: Tensor) -> Tensor:
        return self.features.values(self.flat.view(-1, *self.shape), self._by_learner(obs)).flatten(0, 1)

    def _vectors(self, obs: Tensor) -> Tensor:
        return vectors_of(self.features, obs, self.count, self.state.dtype)

    def _by_learner(self, obs: Tensor) -> Tensor:
        return self._vectors(obs).unflatten(0, (self.state.learners, -1))

    def _taken(self, action: Tensor | None) -> Tensor:
        if not self.actions:
            return self.column(1.0)
        return (self._checked(action) == torch.arange(self.actions, device=self.state.device)).to(self.state.dtype)

    @staticmethod
    def _only(lanes: Tensor | None, increment: Tensor) -> Tensor:
        return increment if lanes is None else torch.where(lanes[:, None], increment, NOTHING)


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
