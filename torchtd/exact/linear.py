"""Solves the Bellman equation of a chain."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

ALWAYS_FACTOR = 1_000  # states
ROUNDS, ITERATIONS = 8, 100


def bellman_solver(moves: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray]:
    """A function from r to the v with v = r + moves @ v.

    Factoring suits tracks and walks, but fills in on a chain that mixes fast, which is where iteration converges.
    """
    system = sparse.eye_array(moves.shape[0], format="csr") - moves
    factors = None

    def solve(reward: np.ndarray) -> np.ndarray:
        nonlocal factors
        if factors is None and len(reward) > ALWAYS_FACTOR and (values := _iterate(system, reward)) is not None:
            return values
        if factors is None:
            factors = linalg.splu(system.tocsc())
        return factors.solve(reward)

    return solve


@np.errstate(all="ignore")
def _iterate(system: sparse.csr_array, reward: np.ndarray) -> np.ndarray | None:
    values, residual = np.zeros(len(reward)), reward
    for _ in range(ROUNDS):  # each removes the last one's error
        size = np.abs(residual).max()
        if size <= 1e-14 * np.abs(values).max() < np.inf:
            return values
        # Scaled, because bicgstab's tests for breakdown are absolute
        values = values + size * linalg.bicgstab(system, residual / size, rtol=1e-9, maxiter=ITERATIONS)[0]
        residual = reward - system @ values
        if not np.abs(residual).max() < 0.1 * size:
            break
    return None
