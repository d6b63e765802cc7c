"""Arrays of weights, as a rule sees them: read at an observation, add at an observation.

This is also where the environments that share an array have their increments combined.
"""

from torchtd.weights.base import Layout, Totals, Weights
from torchtd.weights.dense import DenseWeights
from torchtd.weights.sparse import SparseWeights, zeroed

__all__ = ["DenseWeights", "Layout", "SparseWeights", "Totals", "Weights", "new_weights", "zeroed"]


def new_weights(layout: Layout) -> Weights:
    return (SparseWeights if layout.features.sparse else DenseWeights)(layout)
