"""How a rule's increments reach an array of weights: as they are, sized by visits, or through an optimiser."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtd.errors import SettingError
from torchtd.memory.totals import Totals
from torchtd.ops.primitives import when
from torchtd.ops.state import PerLearner, State
from torchtd.optimizers import Optimizer, Slots, Update
from torchtd.schedules import VisitDecay

CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_
FLUSH_EVERY = 64  # steps. A power of two


class Term(NamedTuple):
    """One `add`, or one update along a trace. Tensors have a row per environment."""

    lanes: Tensor | None  # that take part; None is all
    by: Tensor | None = None  # α·δ, [env, 1]. It is None where `along` is the sum of an episode's increments
    along: Tensor | None = None  # z, where it is held as [env, weight]
    visit: tuple[Tensor, Tensor | None] | None = None  # the observation and action, where z is their gradient
    gradient: Callable[[], Tensor] | None = None  # of the latest visit
    decay: Tensor | float = 0.0


class Descent:
    """Plain gradient descent, which touches only the weights that an increment names."""

    def visit(self, index: Tensor) -> None:
        pass

    def sized(self, index: Tensor, amount: Tensor, visitors: Tensor | float) -> Tensor:
        """`amount` times the own step size of each entry."""
        return amount


class ByVisits(Descent):
    """The optimiser behind `alpha=VisitDecay()`, whose slot counts the visits to each entry."""

    def __init__(self, state: State, size: int, step_sizes: VisitDecay) -> None:
        self._step_sizes, self._visits = step_sizes, Totals(state, size, torch.int64)

    def visit(self, index: Tensor) -> None:
        self._visits.add(index, torch.ones_like(index))

    def sized(self, index: Tensor, amount: Tensor, visitors: Tensor | float) -> Tensor:
        visits = self._visits.at(index).clamp(min=1)
        return amount * self._step_sizes.at(visits.to(amount.dtype), visitors)


class Optimized(Descent):
    """An optimiser with its slots. It may move every weight at every update, as Adam does after a zero gradient.

    Rules multiply their increments by the step size, so it is divided out again here.
    """

    def __init__(self, state: State, size: int, optimizer: Optimizer, step_size: str) -> None:
        self._state, self.step_size = state, step_size
        new = Slots(state, size)
        self._slots, self._vectors, self._steps = optimizer.memory(new), new.vectors, PerLearner(state, 0)
        self.present: tuple[Optimizer, Tensor] | None = None  # within a step: with its schedules' values, and alpha

    def step(self, terms: Sequence[Term], total: Callable[[Tensor], Tensor], move: Callable[[Tensor], None]) -> None:
        """Take one step. `total(factor)` sums the terms' mean increments times `factor`, and `move` adds the change."""
        if self.present is None:
            raise SettingError("under an optimizer, a rule may add to weights only in its update()")
        state, (optimizer, alpha) = self._state, self.present
        inverse = torch.where(alpha > negligible(state.dtype), 1 / alpha, 0)
        direction, shrink = total(inverse), None
        optimizer = state.spread(optimizer, 1, lambda number: number[:, None])
        if optimizer.clip is not None:
            shrink = (optimizer.clip / ((direction * direction).sum(1, keepdim=True).sqrt() + CLIP_EPS)).clamp(max=1)
            direction = direction * shrink
        lanes = [term.lanes for term in terms if term.lanes is not None]
        taking_part = functools.reduce(torch.logical_or, lanes) if len(lanes) == len(terms) else None
        parts = _Parts(state, terms, direction, inverse, shrink)
        with state.regrouped(1, taking_part):
            update = Update(alpha, direction, parts.error, parts.trace, parts.gradient, parts.decay)
            change = optimizer.step(update, **self._slots)
            if not isinstance(change, Tensor) or change.shape != direction.shape:
                raise SettingError(f"{type(optimizer).__name__}.step must return a tensor of shape [learner, weight]")
            move(change)
            if self._vectors:
                self._steps.set(steps := self._steps.get() + 1)
                when(state.masked(steps & (FLUSH_EVERY - 1) == 0), self._flush)

    def _flush(self, learners: Tensor) -> None:
        """An average of zeros would otherwise decay into subnormal numbers, which are slow, and stay there."""
        for slot in self._vectors:
            slot.set(torch.where(slot.get().abs() < negligible(self._state.dtype), 0, slot.get()), learners)


def negligible(dtype: torch.dtype) -> float:
    """Smaller numbers than this soon lead to subnormal ones."""
    return torch.finfo(dtype).tiny / torch.finfo(dtype).eps


class _Parts:
    """What an `Update` works out only on demand. Of several terms, the first gives the error."""

    def __init__(
        self, state: State, terms: Sequence[Term], direction: Tensor, inverse: Tensor, shrink: Tensor | None
    ) -> None:
        self._state, self._first, self._direction, self._inverse = state, terms[0], direction, inverse
        self._decay, self._alone = terms[-1].decay, state.envs == 1
        self._held = terms[0].along if self._alone and len(terms) == 1 and shrink is None else None
        self._grouping = state.grouping()

    def error(self) -> Tensor:
        by, lanes = self._first.by, self._first.lanes
        if by is None:
            raise SettingError(
                "update='episode' sums the errors of many steps, but this optimizer needs that of one: use 'step'"
            )
        if not self._alone:
            by = by.abs() if lanes is None else torch.where(lanes[:, None], by.abs(), 0)
        return self._state.mean(by) * self._inverse

    def trace(self) -> Tensor:
        error = self.error()
        return self._direction / torch.where(error != 0, error, 1) if self._held is None else self._held

    def gradient(self) -> Tensor:
        if self._first.gradient is None:
            raise SettingError("this optimizer needs the gradient of a visit, and the rule's update names none")
        with self._grouping():
            return self._state.mean(self._first.gradient())

    def decay(self) -> Tensor:
        if isinstance(self._decay, Tensor) and self._decay.dim():
            return self._state.mean(self._decay[:, None])
        return torch.zeros_like(self._inverse) + self._decay
