"""Solves the Bellman equation of a chain."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

ALWAYS_FACTOR = 1_000  # states
ITERATIONS = 100


def bellman_solver(moves: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray]:
    """A function from r to the v with v = r + moves @ v.

    Factoring suits tracks and walks, but fills in on a chain that mixes fast, which is where iteration converges.
    """
    system = sparse.eye_array(moves.shape[0], format="csr") - moves
    factors = None

    def solve(reward: np.ndarray) -> np.ndarray:
        nonlocal factors
        if factors is None and len(reward) > ALWAYS_FACTOR:
            values = np.zeros(len(reward))
            with np.errstate(all="ignore"):
                for _ in range(2):  # the second round removes the first one's error
                    change, failed = linalg.bicgstab(system, reward - system @ values, rtol=1e-9, maxiter=ITERATIONS)
                    values += change
                    if np.abs(reward - system @ values).max() <= 1e-14 * np.abs(values).max() < np.inf:
                        return values
                    if failed:
                        break
        if factors is None:
            factors = linalg.splu(system.tocsc())
        return factors.solve(reward)

    return solve
