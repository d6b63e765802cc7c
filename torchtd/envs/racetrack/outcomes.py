"""One track under one setting of every rule, as a list of outcomes."""

import dataclasses
import functools

import numpy as np

from torchtd.envs.finite import FiniteMDP
from torchtd.envs.racetrack.physics import ACCELERATIONS, COAST, CRASHED, FINISHED
from torchtd.envs.racetrack.tables import Tables


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Like a FiniteMDP, but a restart is listed once, and not for each start cell."""

    tables: Tables
    track: int
    slip: float
    rewards: tuple[float, float, float]  # by event
    restarts: bool
    by_cell: bool
    gamma: float
    generated: bool

    n_actions, available = len(ACCELERATIONS), None

    @property
    def n_states(self) -> int:
        return int(self.tables.n_states[self.track])

    @property
    def n_observations(self) -> int:
        return int(self.tables.n_cells[self.track]) if self.by_cell else self.n_states

    @property
    def n_starts(self) -> int:
        return int(self.tables.n_starts[self.track])

    @property
    def start(self) -> np.ndarray:
        return (np.arange(self.n_states) < self.n_starts) / self.n_starts

    @property
    def observations(self) -> np.ndarray | None:
        return self.tables.seen.numpy()[self.tables.span(self.track)] if self.by_cell else None

    def own_rows(self, table: np.ndarray) -> np.ndarray:
        """Drop the spare rows that a table has if it was learnt in one batch with larger generated tracks."""
        return table[: self.n_observations] if self.generated else table

    def branches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next state and the event, [pair, branch], and each branch's chance: the action works, or it slips.

        A restart leads to the number after the last state.
        """
        after, event = self.tables.moves(self.track)
        after = np.where(event == FINISHED, 0, np.where(self.restarts & (event == CRASHED), len(after), after))
        chances = np.array([1 - self.slip, self.slip])

        def branched(part: np.ndarray) -> np.ndarray:
            both = np.broadcast_arrays(part, part[:, COAST, None])
            return np.stack([both[branch].ravel() for branch in np.flatnonzero(chances)], 1)

        return branched(after), branched(event), chances[chances > 0]


@functools.lru_cache(maxsize=2)
def listed(outcomes: Outcomes) -> FiniteMDP:
    """Every transition, which for a restart is one for each start cell."""
    start, (after, event, chances) = outcomes.start, outcomes.branches()
    restarts = after.ravel() == len(start)
    counts = np.where(restarts, outcomes.n_starts, 1)
    branch = np.arange(len(counts)).repeat(counts)
    cell = np.arange(len(branch)) - (counts.cumsum() - counts)[branch]
    state, action, kind = np.unravel_index(branch, (len(start), outcomes.n_actions, len(chances)))
    event = event.ravel()[branch]
    return FiniteMDP(
        state=state,
        action=action,
        next_state=np.where(restarts[branch], cell, after.ravel()[branch]),
        probability=chances[kind] / counts[branch],
        reward=np.array(outcomes.rewards)[event],
        terminated=event == FINISHED,
        start=start,
        observations=outcomes.observations,
        gamma=outcomes.gamma,
    )
