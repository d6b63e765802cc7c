"""Built-in and generated maps: grids of cells, with row 0 at the top."""

import numpy as np
import torch

from torchtd.ops.noise import Noise, stream_keys

WALL, ROAD, START, FINISH = range(4)
KINDS = ("wall", "road", "start", "finish")
BENDS = 4  # of a generated track

DRAWINGS = {
    "bend": """
        #####..........F
        ###............F
        ##.............F
        #..............F
        #.......########
        #.....##########
        #....###########
        #....###########
        #....###########
        #....###########
        #SSSS###########
    """,
    "hairpin": """
        #####........#####
        ###............###
        ##..............##
        #................#
        #......####......#
        #.....######.....#
        #....########....#
        #....########....#
        #....########....#
        #....########....#
        #....########....#
        #....########....#
        #....########....#
        #SSSS########FFFF#
    """,
    "slalom": """
        ##############################
        S......##...........##.......F
        S......##...........##.......F
        S......##...........##.......F
        #......##....###....##.......#
        #............###.............#
        #............###.............#
        ##...........###............##
        ####.......#######........####
        ##############################
    """,
    "shortcut": """
        #######............#######
        ####..................####
        ##......................##
        #........########........#
        #......############......#
        #.....##############.....#
        #....################....#
        #....################....#
        #....#######...######....#
        #............#...........#
        #....################....#
        #SSSS################FFFF#
    """,
}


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


def random_tracks(layouts: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """[track, row, column]: for each seed, a road that winds from the bottom left to the top right.

    Neither edge of the road ever moves left, so from every cell a car can finish by going only up and right.
    """
    seeds = torch.from_numpy(layouts)
    noise = Noise(stream_keys(seeds, torch.zeros_like(seeds)), torch.float64).within("track")

    def between(low: float, high: float, purpose: str) -> np.ndarray:
        return low + (high - low) * noise.uniform(purpose).numpy()[:, None]

    wide, tall = (np.floor(2 + between(0, side / 5, name)) for name, side in (("wide", columns), ("tall", rows)))
    height = np.arange(rows)[::-1]
    shares = [between(0.1, 1, f"share {bend}") for bend in range(BENDS)]

    def shift(height: np.ndarray) -> np.ndarray:
        """How far right the road has moved at each height: a sum of ramps, one for each bend."""
        moved = np.zeros(())
        for bend, share in enumerate(shares):
            top = (rows - tall) * (between(0.25, 1, f"top {bend}") if bend else 1)
            length = top * between(0.01, 0.7, f"length {bend}") ** 2
            moved = moved + share * (1 - (top - height) / length).clip(0, 1)
        return np.round(moved / sum(shares) * (columns - wide))[:, :, None]

    column = np.arange(columns)
    grids = ((column >= shift(height - tall)) & (column < shift(height) + wide[:, None])).astype(np.int8)
    grids[:, -1] *= START
    grids[:, :, -1] *= FINISH
    return grids
