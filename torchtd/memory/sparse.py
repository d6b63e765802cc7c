import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchtd.features.base import Table, encode
from torchtd.memory.entries import Entries, new_entries
from torchtd.memory.traces import Trace, _hit
from torchtd.memory.weights import NOTHING, Layout, Totals, Weights
from torchtd.ops.primitives import any_nonzero, ordered_sum


class SparseWeights(Weights):
    """Weights of which each value sums a few: those of a table, or of sparse binary features."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        state = self.state
        # With shared weights a second column marks the entry, so that an increment of zero still counts as a hit.
        self._pending = new_entries(state, self.size, 1 + state.shared) if self.update == "episode" else None
        self._visits = None if layout.step_sizes is None else Totals(state, self.size, torch.int64)
        if state.shared:
            self._pool = state.zeros(self.size, 2, dtype=state.dtype, per_learner=True)  # sum of increments, hits

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        return ordered_sum(self.at(self.index(obs, action)))

    def _add(self, obs: Tensor, action: Tensor | None, amount: Tensor, hit: Tensor | float) -> None:
        index = self.visit(obs, action)
        if self._pending is not None:
            for entry in index.unbind(1):
                self._pending.visit(entry, lambda pending, *hit: [pending + amount, *map(torch.ones_like, hit)])
            return
        self._push(index, amount, self.column(hit), self._active())
        self._settle(index)

    @contextlib.contextmanager
    def adding(self, obs: Tensor, action: Tensor | None, by: Tensor, hit: float = 0.0) -> Iterator[None]:
        if self._pending is not None:
            self.add(obs, action, by=by)
            yield
            return
        index = self.visit(obs, action) if hit else self.index(obs, action)
        self._push(index, self.column(by), hit, self._active())
        yield
        self._settle(index)

    def terms(self, obs: Tensor, action: Tensor | None = None) -> tuple[Tensor, Tensor]:
        index = self.index(obs, action)
        return index, torch.ones_like(index, dtype=self.state.dtype)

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
        return active * self.actions + self._checked(action) if self.actions else active

    def visit(self, obs: Tensor, action: Tensor | None) -> Tensor:
        """`index`, counted as a visit."""
        index = self.index(obs, action)
        if self._visits is not None:
            self._visits.add(index, torch.ones_like(index))
        return index

    def at(self, index: Tensor) -> Tensor:
        return self.state.gather(self.flat, index)

    def end_episode(self, done: Tensor) -> None:
        if self._pending is not None:
            self.add_each(self._pending, lambda _, pending, *hit: (pending, 1.0), zeroed, done)

    def _read_all(self, obs: Tensor) -> Tensor:
        active = encode(self.features, obs, self.count)
        rows = self.state.by_learner(active)[:, :, None].expand(-1, -1, self.actions)
        return ordered_sum(self.flat.view(-1, *self.shape).gather(1, rows).view(*active.shape, self.actions))

    def _active(self) -> Tensor | None:
        return None if self.state.active is None else self.state.active[:, None]

    def _sized(self, index: Tensor, amount: Tensor, hits: Tensor | float) -> Tensor:
        """`amount` times each entry's own step size, if it has one."""
        if self._visits is None or self.layout.step_sizes is None:
            return amount
        return amount * self.layout.step_sizes.at(self._visits.at(index).clamp(min=1).to(amount.dtype), hits)

    def _push(self, index: Tensor, amount: Tensor, hit: Tensor | float, live: Tensor | None) -> None:
        amount = amount.expand(index.shape)
        if not self.state.shared:
            amount = self._sized(index, amount, 1.0)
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
        moved = self.at(index) + self._sized(index, total / divisor, divisor)
        self.flat.scatter_(1, self.state.by_learner(index), self.state.by_learner(moved))
        self._pool.scatter_(1, pooled, 0.0)

    def _pool_index(self, index: Tensor) -> Tensor:
        return self.state.by_learner(index)[:, :, None].expand(-1, -1, 2)


def zeroed(*columns: Tensor) -> Sequence[Tensor]:
    return [torch.zeros_like(column) for column in columns]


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


def _without_z(z: Tensor, *rest: Tensor) -> list[Tensor]:
    return [torch.zeros_like(z), *rest]
