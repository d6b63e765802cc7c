"""The expected return of acting greedily on learnt values, for many learners at once."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from torchtd.envs import FiniteMDP
from torchtd.exact.model import Model

NEGLIGIBLE = 1e-18  # chance of being in a state
STATES_AT_ONCE = 2**22


def greedy_returns(
    mdp: FiniteMDP, greedy: Callable[[np.ndarray, np.ndarray], np.ndarray], learners: np.ndarray, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each learner's expected undiscounted return within `horizon` steps, and its chance of finishing by then.

    `greedy(learners, observations)` marks the best actions. The start distribution is pushed forward as a sparse
    matrix, so the work follows the states that a policy really visits.
    """
    model = Model.of(mdp)
    seen = np.arange(model.states) if mdp.observations is None else mdp.observations
    totals = []
    for part in np.array_split(learners, -(-len(learners) * model.states // STATES_AT_ONCE)):
        mass = sparse.csr_array(np.ones((len(part), 1))) @ sparse.csr_array(model.start[None])
        total = np.zeros((len(part), 2))
        for _ in range(horizon):
            if not mass.nnz:
                break
            row = np.repeat(np.arange(len(part)), np.diff(mass.indptr))
            best = greedy(part[row], seen[mass.indices])
            ties = best.sum(1)
            place, action = np.nonzero(best)
            pairs = mass.indices[place].astype(np.int64) * model.actions + action
            first = np.concatenate([[0], np.cumsum(ties)])[mass.indptr]
            flow = sparse.csr_array(((mass.data / ties)[place], pairs, first), shape=(len(part), len(model.reward)))
            total += np.stack([flow @ model.reward, flow @ model.ending], 1)
            mass = flow @ model.moves
            mass.data[mass.data < NEGLIGIBLE] = 0
            mass.eliminate_zeros()
        totals.append(total)
    returns, finished = np.concatenate(totals).T
    return returns, finished.clip(max=1)
