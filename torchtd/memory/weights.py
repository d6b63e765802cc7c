"""Arrays of weights, as a rule sees them: read at an observation, add at an observation."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchtd.errors import SettingError
from torchtd.features import Features
from torchtd.memory.shares import Origins
from torchtd.ops.primitives import in_range
from torchtd.ops.state import State
from torchtd.schedules import VisitDecay

MAX_WEIGHTS = 2**31 - 1
NOTHING = -0.0  # adding it changes no bit of any number


class Layout(NamedTuple):
    state: State
    features: Features
    n_features: int
    actions: int  # 0 for state values
    init: Tensor | float  # one number, one for each lane, or [learner, weight]
    # When an increment lands: "step" at once, "episode" at its episode's end, "batch" never (`increments` sums them)
    update: str
    allowed: Callable[[Tensor], Tensor] | None = None  # observations -> the actions that `read_all` shows
    step_sizes: VisitDecay | None = None  # these scale every increment


class Weights:
    """Each learner's weights: one for each feature, or for each feature and action, or a network's."""

    def __init__(self, layout: Layout, origins: Origins) -> None:
        self.layout, self.origins = layout, origins
        self.state, self.features, self.count, self.actions, init, self.update, self.allowed, _ = layout
        state = self.state
        self.shape = (self.count, self.actions) if self.actions and self.features.linear else (self.count,)
        self.size = math.prod(self.shape)
        self.flat = self.increments = state.zeros(self.size, dtype=state.dtype, per_learner=True)
        if self.size > MAX_WEIGHTS:
            raise SettingError(f"env needs {self.size:,} weights per learner; the limit is {MAX_WEIGHTS:,}")
        first = torch.as_tensor(init, dtype=state.dtype).to(state.device)
        if first.any():
            self.flat.copy_(first if first.dim() == 2 else first.expand(state.lanes)[:: state.envs, None])
        if self.update == "batch":
            self.increments = state.zeros(self.size, dtype=state.dtype, per_learner=True)
        if state.shared:
            self._envs = state.constant(state.full_envs, state.dtype)

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """The value of each observation, or of each observation and action. State values ignore `action`."""
        raise NotImplementedError

    def read_all(self, obs: Tensor) -> Tensor:
        """The values of every action, [env, action]. One that is not available has -infinity."""
        if not self.actions:
            raise SettingError("read_all needs action values: set `control = True` on the rule")
        values = self._read_all(obs)
        return values if self.allowed is None else torch.where(self.allowed(obs), values, -torch.inf)

    def add(
        self,
        obs: Tensor,
        action: Tensor | None = None,
        *,
        by: Tensor | float,
        where: Tensor | None = None,
        share: Tensor | None = None,
    ) -> None:
        """Add `by` times the value's gradient, for the environments in `where` or for all.

        A shared table scales it by `share`, which by default is that of the visit that `obs` comes from.
        """
        with self.only(where):
            self._add(obs, action, self.column(by))

    def add_with_correction(self, obs: Tensor, by: Tensor, next_obs: Tensor, correction: Tensor, where: Tensor) -> None:
        """The two terms of gradient TD. The `correction`, added in `where`, must vanish at the fixed point."""
        with self.adding(obs, None, by):
            self.add(next_obs, by=correction, where=where)

    @contextlib.contextmanager
    def adding(self, obs: Tensor, action: Tensor | None, by: Tensor) -> Iterator[None]:
        """`add`, as one update with what the block adds. Shared weights are then rounded once, and not twice."""
        self.add(obs, action, by=by)
        yield

    def share(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """What a visit that is made now counts for: 1, unless other environments visit the same entry of a table."""
        return self.column(1.0)[:, 0]

    @contextlib.contextmanager
    def only(self, lanes: Tensor | None) -> Iterator[None]:
        """Within the block, the other environments neither visit nor change anything."""
        state, outer = self.state, self.state.active
        state.active = outer if lanes is None else state.masked(self._per_env(lanes))
        yield
        state.active = outer

    def terms(self, obs: Tensor, action: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The value's gradient, as places in `flat` and the slope at each: both [env, k]."""
        raise NotImplementedError

    def end_episode(self, done: Tensor) -> None:
        raise NotImplementedError

    def column(self, number: Tensor | float) -> Tensor:
        """One number per environment, as [env, 1] in the weights' dtype."""
        state = self.state
        if not isinstance(number, Tensor):
            return torch.full((state.lanes, 1), number, dtype=state.dtype, device=state.device)
        return self._per_env(number).to(state.dtype).expand(state.lanes)[:, None]

    def _per_env(self, tensor: Tensor) -> Tensor:
        if tensor.shape not in ((), (1,), (self.state.lanes,)):
            shape = ["env", *tensor.shape[1:]] if len(tensor) == self.state.lanes else list(tensor.shape)
            raise SettingError(
                f"by, decay, where and action each take one number per environment, of shape [env]; got shape {shape}"
            )
        return tensor

    def _add(self, obs: Tensor, action: Tensor | None, amount: Tensor) -> None:
        raise NotImplementedError

    def _read_all(self, obs: Tensor) -> Tensor:
        raise NotImplementedError

    def _checked(self, action: Tensor | None) -> Tensor:
        if action is None:
            raise SettingError("these are action values: pass the action too, or use read_all")
        return in_range(self._per_env(action), self.actions, "an action")[:, None]


class Totals:
    """64-bit sums over all of a learner's environments."""

    def __init__(self, state: State, size: int, dtype: torch.dtype) -> None:
        self._state, self.flat = state, state.zeros(size, dtype=dtype, per_learner=True)

    def at(self, index: Tensor) -> Tensor:
        return self._state.gather(self.flat, index)

    def add(self, index: Tensor, amount: Tensor, live: Tensor | None = None) -> None:
        """By default for the environments that have not stopped."""
        if live is None and self._state.active is not None:
            live = self._state.active[:, None]
        amount = amount if live is None else torch.where(live, amount, 0)
        self._state.accumulate(self.flat, index, amount.to(self.flat.dtype))
