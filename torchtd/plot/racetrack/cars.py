"""Drives cars for a picture, which needs what an episode does not record: where a crash or the finish happened."""

from typing import NamedTuple

import numpy as np

from torchtd.envs import Racetrack
from torchtd.envs.racetrack.physics import COAST, CRASHED


class Move(NamedTuple):
    begin: np.ndarray  # [car, x or y]
    end: np.ndarray
    crashed: np.ndarray
    restarts: np.ndarray  # after the finish, or a crash that sends the car back


class Cars:
    """They begin on the start cells in turn, and race again when they finish."""

    def __init__(self, env: Racetrack, count: int, seed: int, slip: float) -> None:
        self._env, self._slip = env, slip
        self._starts, self._random = np.count_nonzero(env.start), np.random.default_rng(seed)
        self.state = np.linspace(0, self._starts - 1, count).round().astype(np.int64)

    def move(self, weights: np.ndarray) -> Move:
        """Each car takes an action in proportion to its `weights`, [car, action]."""
        count, total = len(self.state), weights.cumsum(1)
        action = (total <= self._random.random((count, 1)) * total[:, -1:]).sum(1)
        action[self._random.random(count) < self._slip] = COAST
        begin, (end, event, after) = self._env.states[self.state, :2], self._env.landings(self.state, action)
        restarts = after < 0
        self.state = np.where(restarts, self._random.integers(self._starts, size=count), after)
        return Move(begin[:, ::-1], end[:, ::-1], event == CRASHED, restarts)
