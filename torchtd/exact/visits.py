"""The expected visits to each state of a chain within a number of steps."""

from collections.abc import Callable

import numpy as np

NEGLIGIBLE = 1e-18  # chance of being in a state
TOLERANCE = 1e-11  # on the sum of the errors in those chances, at any step
LEAD_IN, STRIDE, BASIS, MOST_STRIDES = 32, 6, 60, 10**5

Step = Callable[[np.ndarray], np.ndarray]  # the chance of being in each state, one step later


def by_stepping(step: Step, mass: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The visits, and the chances after the last step."""
    visits = np.zeros(len(mass))
    for taken in range(1, steps + 1):
        visits += mass
        mass = step(mass)
        if taken % 8 == 0:
            mass[np.abs(mass) < NEGLIGIBLE] = 0
            if not mass.any():
                break
    return visits, mass


def by_projecting(step: Step, mass: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The same, in fewer steps where episodes last: their chances soon keep to a subspace of few dimensions."""
    strides = max(steps - LEAD_IN, 0) // STRIDE
    visits, mass = by_stepping(step, mass, steps - strides * STRIDE)

    def stride(mass: np.ndarray) -> np.ndarray:
        for _ in range(STRIDE):
            mass = step(mass)
        return mass

    powers = _powers(stride, mass, strides) if mass.any() and BASIS < strides < MOST_STRIDES else None
    if powers is None:
        later, last = by_stepping(step, mass, strides * STRIDE)
    else:
        total, last = powers
        later = by_stepping(step, total, STRIDE)[0]
    return visits + later, last


def _powers(stride: Step, mass: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The sum of the first `count` terms of mass, stride(mass), ..., and the next term; None if they are not accurate.

    This is Arnoldi's method. The long products use einsum, whose rounding does not depend on the number of threads.
    """
    basis, projected = np.empty((BASIS + 1, len(mass))), np.zeros((BASIS + 1, BASIS))
    scale = np.sqrt(np.square(mass).sum())
    basis[0] = mass / scale
    for size in range(1, BASIS + 1):
        rest = stride(basis[size - 1])
        for _ in range(2):  # the second pass removes the first one's rounding
            parts = np.einsum("vs,s->v", basis[:size], rest)
            rest -= np.einsum("vs,v->s", basis[:size], parts)
            projected[:size, size - 1] += parts
        projected[size, size - 1] = length = np.sqrt(np.square(rest).sum())
        terms, power = scale * np.eye(size, 1), projected[:size, :size]
        with np.errstate(all="ignore"):
            while terms.shape[1] < count:
                terms, power = np.hstack([terms, power @ terms])[:, :count], power @ power
            # Each term leaves out its last coefficient times `rest`, and a chain never enlarges what was left out.
            if np.abs(terms[-1]).sum() * np.abs(rest).sum() <= TOLERANCE:
                total = np.einsum("vs,v->s", basis[:size], terms.sum(1))
                last = np.einsum("vs,v->s", basis[:size], projected[:size, :size] @ terms[:, -1])
                return total.clip(0), last.clip(0)
        basis[size] = rest / length
    return None
