"""Arrays of weights, as a rule sees them: read at an observation, add at an observation.

This is also where the environments that share an array have their increments combined.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchtd.entries import Entries, new_entries
from torchtd.errors import SettingError
from torchtd.features import Features, Table, encode
from torchtd.primitives import any_nonzero, in_range, ordered_sum
from torchtd.state import State

MAX_WEIGHTS = 2**31 - 1
NOTHING = -0.0  # adding it changes no bit of any number


class Weights:
    """One weight for each feature, or each feature and action, for every learner.

    `update` says when an increment lands: "step" at once, "episode" at the end of its episode, and "batch" never
    (it is summed in `increments`). `allowed`, [learner, feature, action], hides the other actions from `read_all`.
    """

    def __init__(
        self, state: State, features: Features, count: int, actions: int, init: Tensor | float, update: str
    ) -> None:
        self.state, self.features, self.count, self.actions, self.update = state, features, count, actions, update
        self.shape = (count, actions) if actions else (count,)
        self.size = count * max(actions, 1)
        self.flat = state.zeros(self.size, dtype=state.dtype, per_learner=True)
        if self.size > MAX_WEIGHTS:
            raise SettingError(f"env needs {self.size:,} weights a learner; the limit is {MAX_WEIGHTS:,}")
        first = torch.as_tensor(init, dtype=state.dtype, device=state.device).expand(state.lanes)[:: state.envs]
        if first.any():
            self.flat.copy_(first[:, None])
        self.increments = (
            state.zeros(self.size, dtype=state.dtype, per_learner=True) if update == "batch" else self.flat
        )
        # With shared weights a second column marks the entry, so that an increment of zero still counts as a hit.
        self._pending = new_entries(state, self.size, 1 + state.shared) if update == "episode" else None
        self.allowed: Tensor | None = None
        if state.shared:
            self._pool = state.zeros(self.size, 2, dtype=state.dtype, per_learner=True)  # sum of increments, hits
            self._envs = state.constant(state.full_envs, state.dtype)

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """The value of each observation, or of each observation and action. State values ignore `action`."""
        return ordered_sum(self.at(self.index(obs, action)))

    def read_all(self, obs: Tensor) -> Tensor:
        """The values of every action, [env, action]."""
        if not self.actions:
            raise SettingError("read_all needs action values: set `control = True` on the rule")
        active = encode(self.features, obs, self.count)
        rows = self.state.by_learner(active)[:, :, None].expand(-1, -1, self.actions)
        values = self.flat.view(-1, *self.shape).gather(1, rows)
        if self.allowed is not None:
            values = torch.where(self.allowed.gather(1, rows), values, -torch.inf)
        return ordered_sum(values.view(*active.shape, self.actions))

    def add(self, obs: Tensor, action: Tensor | None = None, *, by: Tensor | float) -> None:
        """Add `by` to each active weight."""
        index = self.index(obs, action)
        amount = self.column(by)
        if self._pending is not None:
            for entry in index.unbind(1):
                self._pending.visit(entry, lambda pending, *hit: [pending + amount, *map(torch.ones_like, hit)])
            return
        live = self.state.active
        self._push(index, amount, 1.0, None if live is None else live[:, None])
        self._settle(index)

    def add_each(
        self,
        entries: Entries,
        increment: Callable[..., tuple[Tensor, Tensor | float]],
        then: Callable[..., Sequence[Tensor]],
        where: Tensor | None = None,
    ) -> None:
        """Add to the weight of each of `entries`, then replace its columns by `then(*columns)`.

        `increment(index, *columns)` gives the amount, and how much of a hit that is, from 0 to 1, among environments.
        """

        def push(index: Tensor, live: Tensor, *columns: Tensor) -> Sequence[Tensor]:
            # An entry that is all zero is dropped by this pass, and would never be settled.
            self._push(index, *increment(index, *columns), live & any_nonzero(columns) if self.state.shared else live)
            return columns if self.state.shared else then(*columns)

        def settle(index: Tensor, live: Tensor, *columns: Tensor) -> Sequence[Tensor]:
            self._settle(index)
            return then(*columns)

        entries.each(push, where)
        if self.state.shared:
            entries.each(settle, where)

    def index(self, obs: Tensor, action: Tensor | None) -> Tensor:
        """The places of the active weights in `flat`, [env, k]."""
        active = encode(self.features, obs, self.count)
        if not self.actions:
            return active
        if action is None:
            raise SettingError("these are action values: pass the action too, or use read_all")
        return active * self.actions + in_range(action, self.actions, "an action")[:, None]

    def at(self, index: Tensor) -> Tensor:
        return self.state.gather(self.flat, index)

    def column(self, number: Tensor | float) -> Tensor:
        """One number an environment, as [env, 1] in the weights' dtype."""
        number = torch.as_tensor(number, dtype=self.state.dtype, device=self.state.device)
        return number.expand(self.state.lanes)[:, None]

    def end_episode(self, done: Tensor) -> None:
        if self._pending is not None:
            self.add_each(self._pending, lambda _, pending, *hit: (pending, 1.0), zeroed, done)

    def _push(self, index: Tensor, amount: Tensor, hit: Tensor | float, live: Tensor | None) -> None:
        amount = amount.expand(index.shape)
        if not self.state.shared:
            amount = amount if live is None else torch.where(live, amount, NOTHING)
            self.state.accumulate(self.increments, index, amount)
            return
        pairs = torch.stack([amount, torch.ones_like(amount) * hit], -1)
        pairs = pairs if live is None else torch.where(live[..., None], pairs, NOTHING)
        self.state.accumulate(self._pool, index[:, :, None].expand(-1, -1, 2), pairs)

    def _settle(self, index: Tensor) -> None:
        """Move the pooled increments into the weights. It changes nothing where none are pooled."""
        if not self.state.shared:
            return
        pooled = self._pool_index(index)
        total, hits = self._pool.gather(1, pooled).view(*index.shape, 2).unbind(-1)
        divisor = hits.clamp(min=1) if isinstance(self.features, Table) else self._envs[:, None]
        moved = self.at(index) + total / divisor
        self.flat.scatter_(1, self.state.by_learner(index), self.state.by_learner(moved))
        self._pool.scatter_(1, pooled, 0.0)

    def _pool_index(self, index: Tensor) -> Tensor:
        return self.state.by_learner(index)[:, :, None].expand(-1, -1, 2)


def zeroed(*columns: Tensor) -> Sequence[Tensor]:
    return [torch.zeros_like(column) for column in columns]
