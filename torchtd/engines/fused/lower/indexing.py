"""The indexing operators of torch, each as an array of coordinates for every axis of the indexed tensor."""

from collections.abc import Sequence

import numpy as np


def along_axis(axis: int, index: np.ndarray) -> list[np.ndarray]:
    """For gather and scatter: `index` on one axis, and the element's own position on the others."""
    coordinates: list[np.ndarray] = list(np.indices(index.shape, sparse=True))
    coordinates[axis] = index
    return coordinates


def advanced(shape: Sequence[int], indices: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """For tensor[indices], where None takes a whole axis."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    block = np.broadcast_shapes(*(index.shape for index in indices if index is not None))
    whole = [axis for axis in range(len(shape)) if axis not in given]
    # The indexed axes become one block, which stays in place if they are adjacent and otherwise comes first.
    before = given[0] if given[-1] - given[0] + 1 == len(given) else 0
    coordinates = []
    for axis, size in enumerate(shape):
        if axis in whole:
            place = whole.index(axis)
            trailing = len(whole) - place - 1 + (len(block) if place < before else 0)
            coordinates.append(np.arange(size).reshape(size, *[1] * trailing))
        else:
            index = np.asarray(indices[axis])
            coordinates.append(index.reshape((*index.shape, *[1] * (len(whole) - before))))
    return coordinates


def selected(shape: Sequence[int], axis: int, index: np.ndarray) -> list[np.ndarray]:
    """For index_select and index_add."""
    return advanced(shape, [*[None] * (axis % len(shape)), index.reshape(-1)])
