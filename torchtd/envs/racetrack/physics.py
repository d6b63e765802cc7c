"""How cars move over a map: the rule sets, and one move of many cars in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchtd.envs.racetrack.tracks import FINISH, ROAD, WALL

ACCELERATIONS = np.array([(up, right) for up in (-1, 0, 1) for right in (-1, 0, 1)])
COAST = 4  # the action that a slip turns every other into
MOVED, CRASHED, FINISHED = range(3)
ANY_SPEED = 99  # no map that can be read is long enough to reach it


class Physics(NamedTuple):
    """The rules that decide where a move ends. `Racetrack` has a field for each, which explains it."""

    min_speed: int = -ANY_SPEED
    max_speed: int = ANY_SPEED
    path: str = "segment"
    crash: str = "restart"
    stall: str = "allow"
    finish: str = "touch"


def _rule_set(physics: Physics, slip: float, crash: float = -1.0, finish: float = -1.0) -> dict[str, Any]:
    return physics._asdict() | {"slip": slip, "step_reward": -1.0, "crash_reward": crash, "finish_reward": finish}


RULE_SETS = {
    "notebook": _rule_set(Physics(0, 5, "landing", "nudge", "creep", "edge"), slip=0.0, crash=-5.0, finish=0.0),
    "barto": _rule_set(Physics(), slip=0.1),
    "bonet": _rule_set(Physics(path="rows", crash="stop"), slip=0.3),
    "book": _rule_set(Physics(0, 4, stall="ignore"), slip=0.1),
    "course": _rule_set(Physics(-5, 5, crash="stop"), slip=0.2),
}


class Ground:
    """A stack of maps under one set of rules. A place is an index into the maps, flattened with a margin of wall."""

    def __init__(self, grids: np.ndarray, physics: Physics) -> None:
        self.physics = physics
        # Reaching speed v from rest takes v(v + 1) / 2 cells, unless a crash keeps the speed.
        tops = [ANY_SPEED if physics.crash == "nudge" else math.isqrt(2 * side) + 2 for side in grids.shape[1:]]
        self.ups, self.rights = (range(max(physics.min_speed, -top), min(physics.max_speed, top) + 1) for top in tops)
        self.margin = margin = max(max(-speeds[0], speeds[-1]) for speeds in (self.ups, self.rights))
        padded = np.pad(grids, [(0, 0), (margin, margin), (margin, margin)])
        if physics.finish == "edge":
            padded[padded == FINISH] = ROAD
            padded[:, margin:-margin, -margin:] = np.where(grids[:, :, -1:] == FINISH, FINISH, WALL)
        self.shape, self.cells = padded.shape, padded.ravel()
        self._ends_move = (self.cells == WALL) | (self.cells == FINISH)
        up, right = (speed.ravel() for speed in np.meshgrid(self.ups, self.rights, indexing="ij"))
        self._paths = np.array([across - down * self.shape[2] for down, across in _path(up, right, physics.path)])

    def velocity(self, up: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The number of each pair of speeds."""
        return (up - self.ups[0]) * len(self.rights) + right - self.rights[0]

    def drive(self, place: np.ndarray, up: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each car and action, flattened: where the move ends, the velocity's number, and what happened.

        A car that has to restart is left on the last road cell of its path.
        """
        velocity = self._accelerate(place[:, None], up[:, None], right[:, None]).ravel()
        place = place.repeat(len(ACCELERATIONS))
        before, end = self._follow(place, velocity)
        crashed = np.flatnonzero(self.cells[end] == WALL)
        if self.physics.crash == "nudge":
            ways = [place[crashed] - self.shape[2], place[crashed] + 1]
            end[crashed] = np.select([self.cells[way] != WALL for way in ways], ways, place[crashed])
        else:
            end[crashed], velocity[crashed] = before[crashed], self.velocity(np.array(0), np.array(0))
        event = np.full(len(end), MOVED, np.int8)
        event[crashed], event[self.cells[end] == FINISH] = CRASHED, FINISHED
        return end, velocity, event

    def _accelerate(self, place: np.ndarray, up: np.ndarray, right: np.ndarray) -> np.ndarray:
        new_up = (up + ACCELERATIONS[:, 0]).clip(self.ups[0], self.ups[-1])
        new_right = (right + ACCELERATIONS[:, 1]).clip(self.rights[0], self.rights[-1])
        velocity, stalled = self.velocity(new_up, new_right), (new_up == 0) & (new_right == 0)
        if self.physics.stall == "creep":
            return np.where(stalled, velocity + len(self.rights), velocity)
        if self.physics.stall == "ignore":
            return np.where(stalled & (self.cells[place] == ROAD), self.velocity(up, right), velocity)
        return velocity

    def _follow(self, place: np.ndarray, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first wall or finish on each path, or else its last cell; and the cell before that wall or finish."""
        before, end = place.copy(), place + self._paths[-1][velocity]
        cars, last = np.arange(len(place)), place
        for offsets in self._paths:
            at = place + offsets[velocity]
            stopped = self._ends_move[at]
            hit = np.flatnonzero(stopped)
            before[cars[hit]], end[cars[hit]] = last[hit], at[hit]
            going = np.flatnonzero(~stopped & (offsets != self._paths[-1])[velocity])
            if not len(going):
                break
            cars, place, velocity, last = cars[going], place[going], velocity[going], at[going]
        return before, end


def _path(up: np.ndarray, right: np.ndarray, rule: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """The cells that are checked at each velocity, as steps up and right of the car. A short path repeats its end."""
    if rule == "landing":
        return [(up, right)]
    rise, run = np.abs(up), np.abs(right)
    rows, columns, cells = np.zeros_like(up), np.zeros_like(up), []
    while ((rows < rise) | (columns < run)).any():
        if rule == "segment":  # cross the nearer of the next two borders, or both at a corner
            lead = (2 * rows + 1) * run - (2 * columns + 1) * rise
            rows, columns = np.minimum(rows + (lead <= 0), rise), np.minimum(columns + (lead >= 0), run)
        else:  # one cell a row, with halves rounded to the right
            rows = np.minimum(rows + 1, rise)
            nearest = np.abs((2 * rows * right + rise) // np.maximum(2 * rise, 1))
            columns = np.where(rise > 0, nearest, np.minimum(columns + 1, run))
        cells.append((np.sign(up) * rows, np.sign(right) * columns))
    return cells
