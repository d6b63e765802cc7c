"""Drives cars for a picture, which needs what an episode does not record: where a crash or the finish happened."""

from typing import NamedTuple

import numpy as np

from torchtd.envs import Racetrack
from torchtd.envs.racetrack.physics import COAST, CRASHED, FINISHED


class Move(NamedTuple):
    begin: np.ndarray  # [car, x or y]
    end: np.ndarray
    crashed: np.ndarray
    restarts: np.ndarray  # after the finish, or a crash that sends the car back


class Cars:
    """They begin on the start cells in turn, and race again when they finish."""

    def __init__(self, env: Racetrack, count: int, seed: int, slip: float) -> None:
        self._task, self._cells, self._slip = env.outcomes(), env.states[:, :2], slip
        self._after, self._event = self._task.tables.moves(self._task.track)
        self._starts, self._random = self._task.n_starts, np.random.default_rng(seed)
        self.state = np.linspace(0, self._starts - 1, count).round().astype(np.int64)

    def move(self, weights: np.ndarray) -> Move:
        """Each car takes an action in proportion to its `weights`, [car, action]."""
        count, total = len(self.state), weights.cumsum(1)
        action = (total <= self._random.random((count, 1)) * total[:, -1:]).sum(1)
        action[self._random.random(count) < self._slip] = COAST
        begin, after, event = self._cells[self.state], self._after[self.state, action], self._event[self.state, action]
        restarts = (event == FINISHED) | (self._task.restarts & (event == CRASHED))
        self.state = np.where(restarts, self._random.integers(self._starts, size=count), after)
        end = np.where(restarts[:, None], self._task.tables.cell_at(after), self._cells[self.state])
        return Move(begin[:, ::-1], end[:, ::-1], event == CRASHED, restarts)
