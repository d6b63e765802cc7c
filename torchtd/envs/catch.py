import dataclasses

import torch
from torch import Tensor

from torchtd.config.checks import check_count
from torchtd.config.component import option
from torchtd.envs.base import Environment
from torchtd.ops.noise import Noise

LONGEST_SIDE = 1024

Game = tuple[Tensor, Tensor, Tensor]  # the ball's row and column, and the paddle's column


@dataclasses.dataclass(frozen=True)
class Catch(Environment):
    """Move a paddle along the bottom row to catch a falling ball, as in bsuite. Osband et al. (2020).

    It shows a picture, [1, row, column], with 1 at the ball and at the paddle. Actions 0, 1 and 2 move left, stay
    and move right. When the ball reaches the bottom row the episode ends, with 1 for a catch and -1 for a miss.
    """

    rows: int = option(10, "height of the picture")
    columns: int = option(5, "width of the picture")
    n_actions = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        rows = check_count("rows", self.rows, LONGEST_SIDE, low=2)
        vars(self).update(rows=rows, columns=check_count("columns", self.columns, LONGEST_SIDE))

    def reset(self, noise: Noise) -> Game:
        # Real numbers, so that the picture can have the run's dtype
        column = noise.integer(self.columns, "column").to(noise.dtype)
        return noise.full(0.0), column, noise.full(float(self.columns // 2))

    def step(self, state: Game, action: Tensor, noise: Noise) -> tuple[Game, Tensor, Tensor]:
        row, column, paddle = state
        row, paddle = row + 1, (paddle + (action - 1)).clamp(0, self.columns - 1)
        landed = row == self.rows - 1
        return (row, column, paddle), torch.where(landed, torch.where(paddle == column, 1, -1), 0), landed

    def observation(self, state: Game) -> Tensor:
        row, column, paddle = (part[:, None, None, None] for part in state)
        rows = torch.arange(self.rows, dtype=row.dtype, device=row.device)[:, None]
        columns = torch.arange(self.columns, dtype=row.dtype, device=row.device)
        lit = ((rows == row) & (columns == column)) | ((rows == self.rows - 1) & (columns == paddle))
        return lit.to(row.dtype)
