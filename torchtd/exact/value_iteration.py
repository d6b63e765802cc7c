"""Value iteration in place, outwards from the end. Where episodes mostly head that way it settles in tens of sweeps."""

import math

import numpy as np

from torchtd.exact.model import Model

WORTHWHILE = 1_000  # states; fewer are solved faster by factoring
LAYER = 20  # the fewest states in an average layer for which array operations pay
PATIENCE = 20  # sweeps in which the largest change must fall to a quarter
MOST_SWEEPS = 2_000
ROUNDING = 1e-15


class Sweeper:
    """The states in layers, by their fewest moves to termination. A layer reads the new values of those before it."""

    def __init__(self, model: Model, gamma: float, layers: list[np.ndarray]) -> None:
        moves, self.depth = model.moves if gamma == 1 else model.discounted(gamma), len(layers)
        pairs = [(states * model.actions + np.arange(model.actions)[:, None]).ravel() for states in layers]
        self._layers = [(states, rows, moves[rows]) for states, rows in zip(layers, pairs, strict=True)]
        self._states = model.states

    @classmethod
    def of(cls, model: Model, gamma: float) -> "Sweeper | None":
        """None where sweeping does not suit the task."""
        if model.states <= WORTHWHILE or not model.ending.any():
            return None
        away = model.steps_to_end
        order = np.argsort(away, kind="stable")
        edges = np.flatnonzero(away[order[1:]] != away[order[:-1]]) + 1
        return cls(model, gamma, np.split(order, edges)) if len(edges) * LAYER <= model.states else None

    def settle(self, reward: np.ndarray, first: float = 0.0) -> tuple[np.ndarray, bool]:
        """The best values under this reward for each pair, and whether they settled to rounding."""
        values, rewards = np.full(self._states, first), [reward[rows] for _, rows, _ in self._layers]
        change = math.inf
        for _ in range(MOST_SWEEPS // PATIENCE):
            for sweep in range(PATIENCE):
                before = values.copy()
                for (states, _, moves), gain in zip(self._layers, rewards, strict=True):
                    values[states] = (moves @ values + gain).reshape(-1, len(states)).max(0)
                # Each value on its own scale, since a chance of finishing can be tiny and still decide everything
                if sweep % 4 == 3 and (np.abs(values - before) <= ROUNDING * np.abs(values)).all():
                    return values, True
            changes = np.abs(values - before)
            change, earlier = changes.max(), change
            if change < earlier / 4:
                continue
            if change > 10 * ROUNDING * np.abs(values).max():
                break
            # Only small values still move. They will settle too, unless they are what is left where terms cancel.
            if reward.min() < 0 < reward.max() and (changes <= 10 * ROUNDING * self._terms(values, rewards)).all():
                return values, True
        return values, False

    def _terms(self, values: np.ndarray, rewards: list[np.ndarray]) -> np.ndarray:
        """The size of the terms that add up to each value."""
        sizes, terms = np.abs(values), np.empty(self._states)
        for (states, _, moves), gain in zip(self._layers, rewards, strict=True):
            best = (moves @ values + gain).reshape(-1, len(states)).argmax(0)
            terms[states] = (moves @ sizes + np.abs(gain)).reshape(-1, len(states))[best, np.arange(len(states))]
        return terms
