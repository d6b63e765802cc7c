"""A car steers by its acceleration from a start line to a finish line. Sutton & Barto (2018), exercise 5.12."""

import dataclasses
import functools

import numpy as np
from torch import Tensor

from torchtd.envs.base import Environment
from torchtd.envs.finite import FiniteMDP
from torchtd.envs.tracks import START, WALL, notebook_track
from torchtd.noise import Noise
from torchtd.settings import choice, derived

__all__ = ["Racetrack"]

ACCELERATIONS = np.array([(up, right) for up in (-1, 0, 1) for right in (-1, 0, 1)])
TOP_SPEED = 5
STEP_REWARD, CRASH_REWARD, FINISH_REWARD = -1.0, -5.0, 0.0
GAMMA = 0.99


@dataclasses.dataclass(frozen=True)
class Racetrack(Environment):
    """The racetrack over its reachable states. Action a changes the speed up and right by `ACCELERATIONS[a]`."""

    track: str = choice("notebook", help="the map")
    rules: str = choice("notebook", help="the rule set")
    observe: str = choice("state", "position", help="position and velocity, or position alone (not Markov)")
    grid: np.ndarray = derived()  # [row, column]: 0 wall, 1 road, 2 start, 3 finish
    states: np.ndarray = derived()  # the row, column, speed up and speed right of each state
    _mdp: FiniteMDP = derived()

    def __post_init__(self) -> None:
        super().__post_init__()
        grid, states, mdp = _build(self.observe)
        vars(self).update(grid=grid, states=states, _mdp=mdp)
        vars(self).update(n_observations=mdp.n_observations, n_actions=mdp.n_actions, gamma=mdp.gamma)

    @property
    def cells(self) -> np.ndarray:
        """The row and column of each observation."""
        return self.states[:, :2] if self.observe == "state" else np.unique(self.states[:, :2], axis=0)

    def reset(self, noise: Noise) -> Tensor:
        return self._mdp.reset(noise)

    def step(self, state: Tensor, action: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        return self._mdp.step(state, action, noise)

    def observation(self, state: Tensor) -> Tensor:
        return self._mdp.observation(state)

    def model(self) -> FiniteMDP:
        return self._mdp


def _drive(grid: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The notebook's rules: the next state, the reward and the end, for each state and action."""
    row, column, up, right = states.T[:, :, None]
    up, right = (up + ACCELERATIONS[:, 0]).clip(0, TOP_SPEED), (right + ACCELERATIONS[:, 1]).clip(0, TOP_SPEED)
    up = np.where((up == 0) & (right == 0), 1, up)

    def open_at(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        # Only the landing cell counts, and the last column carries on past the edge.
        return (row >= 0) & (grid[row.clip(0), column.clip(max=grid.shape[1] - 1)] != WALL)

    crashed = ~open_at(row - up, column + right)
    pushed_up = open_at(row - 1, column)
    row, column = np.where(crashed, row - pushed_up, row - up), np.where(crashed, column + ~pushed_up, column + right)
    finished = column >= grid.shape[1]
    reward = np.select([finished, crashed], [FINISH_REWARD, CRASH_REWARD], STEP_REWARD)
    return np.stack([row, column, up, right], -1), reward, finished


@functools.cache
def _build(observe: str) -> tuple[np.ndarray, np.ndarray, FiniteMDP]:
    grid = notebook_track()
    starts = np.array([(*cell, 1, 0) for cell in np.argwhere(grid == START)])
    number = np.full((*grid.shape, TOP_SPEED + 1, TOP_SPEED + 1), -1)
    layers, frontier, count = [], starts, 0
    while len(frontier):  # breadth first, so that states met at the same time lie together in memory
        number[*frontier.T] = count + np.arange(len(frontier))
        count += len(frontier)
        after, reward, finished = _drive(grid, frontier)
        layers.append((frontier, after, reward, finished))
        reached = np.unique(np.ravel_multi_index(tuple(after[~finished].T), number.shape))
        frontier = np.stack(np.unravel_index(reached[number.flat[reached] < 0], number.shape), 1)
    states, after, reward, finished = (np.concatenate(part) for part in zip(*layers, strict=True))
    after[finished] = starts[0]
    cells = np.unique(states[:, 0] * grid.shape[1] + states[:, 1], return_inverse=True)[1]
    mdp = FiniteMDP(
        state=np.repeat(np.arange(count), len(ACCELERATIONS)),
        action=np.tile(np.arange(len(ACCELERATIONS)), count),
        next_state=number[*after.reshape(-1, 4).T],
        reward=reward.ravel(),
        terminated=finished.ravel(),
        start=(np.arange(count) < len(starts)) / len(starts),
        observations=cells if observe == "position" else None,
        gamma=GAMMA,
    )
    grid.flags.writeable = states.flags.writeable = False
    return grid, states, mdp
