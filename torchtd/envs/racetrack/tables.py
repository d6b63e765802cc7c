"""The states that a car can reach on each of a stack of maps, and the result of every action in them."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from torchtd.envs.racetrack.physics import ACCELERATIONS, COAST, CRASHED, FINISHED, MOVED, Ground, Physics
from torchtd.envs.racetrack.tracks import ROAD, START
from torchtd.errors import SettingError

MAX_STATES = 2_000_000  # on one track
MAX_STATES_IN_ALL = 50_000_000
MAX_CANDIDATES = 2**28  # road cells times velocities
CELLS_AT_ONCE = 2**14
EVENT_BITS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Tables:
    """The tracks' states lie end to end. Each track numbers its own from 0, breadth first from its start cells.

    A move's code is the next state and then EVENT_BITS for what happened. After a finish, or a crash that restarts,
    there is no one next state, so the code holds the place where the move ended.
    """

    grids: np.ndarray
    states: np.ndarray  # row, column, speed up, speed right
    n_states: np.ndarray  # of each track, as are the next two
    n_cells: np.ndarray
    n_starts: np.ndarray
    margin: int
    # A step reads only these.
    codes: Tensor  # [state * actions + action]
    seen: Tensor  # the number of each state's cell among its track's reachable ones
    first: Tensor  # each track's first state
    starts: Tensor  # n_starts

    def span(self, track: int) -> slice:
        first = int(self.first[track])
        return slice(first, first + self.n_states[track])

    def moves(self, track: int) -> tuple[np.ndarray, np.ndarray]:
        """[state, action]: the two parts of the codes."""
        codes = self.codes.numpy().reshape(-1, len(ACCELERATIONS))[self.span(track)]
        return codes >> EVENT_BITS, codes & (2**EVENT_BITS - 1)

    def branches(self, track: int, slip: float, restarts: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next state and the event, [pair, branch], and each branch's chance: the action works, or it slips.

        A restart leads to the number after the last state.
        """
        after, event = self.moves(track)
        after[event == FINISHED] = 0
        if restarts:
            after[event == CRASHED] = len(after)
        chances = np.array([1 - slip, slip])

        def branched(part: np.ndarray) -> np.ndarray:
            both = np.broadcast_arrays(part, part[:, COAST, None])
            return np.stack([both[branch].ravel() for branch in np.flatnonzero(chances)], 1)

        return branched(after), branched(event), chances[chances > 0]

    def cell_at(self, place: np.ndarray) -> np.ndarray:
        """The row and column of a place in a code."""
        return np.stack(np.divmod(place, self.grids.shape[2] + 2 * self.margin), -1) - self.margin


def explore(grids: np.ndarray, physics: Physics) -> Tables:
    return _explore(grids.tobytes(), grids.shape, physics)


@functools.lru_cache(maxsize=4)
def _explore(cells: bytes, shape: tuple[int, ...], physics: Physics) -> Tables:
    grids, parts, count = np.frombuffer(cells, np.int8).reshape(shape), [], 0
    at_once = max(CELLS_AT_ONCE // grids[0].size, 1)
    for done in range(0, len(grids), at_once):
        if count * len(grids) > MAX_STATES_IN_ALL * done:
            raise SettingError(
                f"{len(grids):,} tracks have about {count * len(grids) // done:,} states, and the limit is "
                f"{MAX_STATES_IN_ALL:,}: use fewer layouts or a smaller size"
            )
        ground = Ground(grids[done : done + at_once], physics)
        parts.append(_tabulate(ground))
        count += len(parts[-1][0])
    states, codes, seen, counts = (np.concatenate(column) for column in zip(*parts, strict=True))
    states.flags.writeable = False
    first, starts = counts.cumsum() - counts, (grids == START).sum((1, 2))
    tensors = map(torch.from_numpy, (codes.ravel(), seen, first, starts))
    return Tables(grids, states, counts, np.maximum.reduceat(seen, first) + 1, starts, ground.margin, *tensors)


def _tabulate(ground: Ground) -> tuple[np.ndarray, ...]:
    """The states, their codes and their cells' numbers, one track after another; and each track's count of states."""
    place, up, right, target, event = _search(ground)
    track, row, column = np.unravel_index(place, ground.shape)
    order, counts = np.argsort(track, kind="stable"), np.bincount(track)
    number = np.empty(len(order), np.int32)
    number[order] = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    if len(counts) > 1:
        area = ground.shape[1] * ground.shape[2]
        target = np.where(_goes_on(ground, event), number.take(target, mode="clip"), target % area)
    reached = np.zeros(ground.shape, bool)
    reached.flat[place] = True
    seen = reached.reshape(len(counts), -1).cumsum(1, dtype=np.int32).ravel()[place] - 1
    states = np.stack([row - ground.margin, column - ground.margin, up, right], 1, dtype=np.int32)
    return states[order], (target << EVENT_BITS | event)[order], seen[order], counts


def _search(ground: Ground) -> list[np.ndarray]:
    """Breadth first, so that states met at the same time lie together in memory."""
    drivable = (ground.cells == ROAD) | (ground.cells == START)
    places, velocities = np.flatnonzero(drivable), len(ground.ups) * len(ground.rights)
    if len(places) * velocities > MAX_CANDIDATES:
        raise _too_large(f"{len(places):,} road cells with {velocities:,} velocities are over {MAX_CANDIDATES:,} pairs")
    first_key = (drivable.cumsum() - 1) * velocities  # a state's key is this for its place, plus its velocity
    number = np.zeros(len(places) * velocities, np.int32)  # from 1, so that untouched memory means not yet reached
    first_speed_up = 1 if ground.physics.stall == "creep" else 0
    at_rest = ground.velocity(np.array(first_speed_up), np.array(0))
    frontier = first_key[ground.cells == START] + at_rest
    number[frontier] = 1 + np.arange(len(frontier))
    layers, count = [], len(frontier)
    while len(frontier):
        if count > MAX_STATES * ground.shape[0]:
            raise _too_large(f"a car can reach over {MAX_STATES:,} states")
        cell, up, right = np.unravel_index(frontier, (len(places), len(ground.ups), len(ground.rights)))
        cars = places[cell], up + ground.ups[0], right + ground.rights[0]
        target, velocity, event = ground.drive(*cars)
        on = np.flatnonzero(_goes_on(ground, event))
        keys = first_key[target[on]] + velocity[on]
        frontier = np.sort(keys[number[keys] == 0])
        frontier = frontier[np.diff(frontier, prepend=-1) > 0]
        number[frontier] = 1 + count + np.arange(len(frontier))
        count += len(frontier)
        target[on] = number[keys] - 1
        layers.append((*cars, *(part.reshape(len(cell), -1) for part in (target.astype(np.int32), event))))
    return [np.concatenate(column) for column in zip(*layers, strict=True)]


def _goes_on(ground: Ground, event: np.ndarray) -> np.ndarray:
    return event == MOVED if ground.physics.crash == "restart" else event != FINISHED


def _too_large(why: str) -> SettingError:
    return SettingError(f"the track is too large: {why}; narrow min_speed and max_speed, or use a smaller map")
