"""A FiniteMDP as sparse matrices over its pairs of a state and an action."""

import dataclasses

import numpy as np
from scipy import sparse

from torchtd.envs import FiniteMDP


@dataclasses.dataclass(frozen=True)
class Model:
    """Pair s * actions + a is action a in state s. A task without actions has one."""

    moves: sparse.csr_array  # [pair, state]: the chance of going on to each state
    ending: np.ndarray  # [pair]: the chance of termination
    reward: np.ndarray  # [pair]: expected
    start: np.ndarray
    actions: int

    @classmethod
    def of(cls, mdp: FiniteMDP) -> "Model":
        actions = max(mdp.n_actions, 1)
        pair, on = mdp.state * actions + (0 if mdp.action is None else mdp.action), ~mdp.terminated
        moves = sparse.csr_array(
            (mdp.probability[on], (pair[on], mdp.next_state[on])), shape=(mdp.n_states * actions, mdp.n_states)
        )
        ending, reward = (np.bincount(pair, mdp.probability * column) for column in (mdp.terminated, mdp.reward))
        return cls(moves, ending, reward, mdp.start, actions)

    @property
    def states(self) -> int:
        return len(self.start)

    def under(self, policy: np.ndarray) -> "Model":
        """The task without actions that remains under a policy of probabilities [state, action]."""
        pairs = np.flatnonzero(policy)
        mix = sparse.csr_array((policy.ravel()[pairs], (pairs // self.actions, pairs)), shape=self.moves.shape[::-1])
        return Model(mix @ self.moves, mix @ self.ending, mix @ self.reward, self.start, 1)

    def action_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        return (self.reward + gamma * (self.moves @ values)).reshape(self.states, self.actions)

    def may_leave(self, inside: np.ndarray) -> np.ndarray:
        """[state, action]: whether the pair can go on to a state that is not `inside`."""
        return (self.moves @ (~inside).astype(np.float64) > 0).reshape(self.states, self.actions)
