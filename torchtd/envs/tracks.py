"""Racetrack maps: grids of cells, with row 0 at the top."""

import numpy as np

WALL, ROAD, START, FINISH = range(4)


def notebook_track() -> np.ndarray:
    """65 rows by 25 columns: a straight up from the start line, then a right turn to the finish."""
    row, column = np.indices((65, 25))
    grid = np.full(row.shape, ROAD, np.int8)
    grid[-1, 7:17] = START
    grid[:10, -1] = FINISH
    grid[row + column < 7] = WALL
    grid[(row > 9) & (column > 16)] = WALL
    grid[(row > 32) & (column < 7) & (5 * column + 65 - row < 40)] = WALL
    return grid
