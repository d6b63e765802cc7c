import dataclasses

import torch
from torch import Tensor

from torchtd.config.component import derived, option, setting
from torchtd.config.sweep import Setting
from torchtd.envs.base import LIMIT_HELP, Environment
from torchtd.envs.normal_quantiles import BITS, normal_quantiles
from torchtd.ops.noise import Noise

# Each puddle is all that lies within RADIUS of a line, which is given by its ranges of x and of y.
PUDDLES = ((0.1, 0.45), (0.75, 0.75)), ((0.45, 0.45), (0.4, 0.8))
RADIUS = 0.1
GOAL = 1.9  # the least x + y

Place = tuple[Tensor, Tensor]


@dataclasses.dataclass(frozen=True)
class PuddleWorld(Environment):
    """Reach the top right corner of the unit square, and keep out of two puddles. Sutton (1996).

    It shows x and y. Actions 0 to 3 move up, right, down and left. Every step costs 1, and more in a puddle.
    """

    stride: Setting = setting(0.05, low=0, help="length of a move")
    std: Setting = setting(0.01, low=0, help="standard deviation of the noise in each coordinate")
    penalty: Setting = setting(400.0, low=0, help="cost for each unit of distance from a puddle's edge")
    max_episode_steps: int | None = option(None, LIMIT_HELP)
    _quantiles: Tensor = derived()
    n_actions = 4
    bounds = ((0.0, 0.0), (1.0, 1.0))

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(_quantiles=normal_quantiles())

    def reset(self, noise: Noise) -> Place:
        x, y = noise.uniform("x"), noise.uniform("y")
        at_goal = x + y >= GOAL  # one start in 200, which goes to the opposite corner
        return torch.where(at_goal, 1 - x, x), torch.where(at_goal, 1 - y, y)

    def step(self, state: Place, action: Tensor, noise: Noise) -> tuple[Place, Tensor, Tensor]:
        def moved(coordinate: Tensor, name: str, forward: int, back: int) -> Tensor:
            direction = (action == forward).to(coordinate.dtype) - (action == back).to(coordinate.dtype)
            drift = self.std * self._quantiles[noise.bits(BITS, name)]
            return (coordinate + self.stride * direction + drift).clamp(0, 1)

        x, y = moved(state[0], "x", 1, 3), moved(state[1], "y", 0, 2)
        depth = torch.zeros_like(x)
        for xs, ys in PUDDLES:
            across, up = x - x.clamp(*xs), y - y.clamp(*ys)
            depth = depth + (RADIUS - (across * across + up * up).sqrt()).clamp(min=0)
        return (x, y), -1 - self.penalty * depth, x + y >= GOAL

    def observation(self, state: Place) -> Tensor:
        return torch.stack(state, 1)
