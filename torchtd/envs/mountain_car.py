import dataclasses
import math

import torch
from torch import Tensor

from torchtd.config.component import option, setting
from torchtd.config.sweep import Setting
from torchtd.envs.base import LIMIT_HELP, Environment
from torchtd.ops.noise import Noise
from torchtd.ops.portable_math import sine

LEFT_WALL, GOAL, RIGHT_WALL = -1.2, 0.5, 0.6
TOP_SPEED = 0.07

Car = tuple[Tensor, Tensor]


@dataclasses.dataclass(frozen=True)
class MountainCar(Environment):
    """A weak car must rock out of a valley. Sutton & Barto (2018), example 10.1.

    It shows its position and velocity. Actions 0, 1 and 2 push left, coast and push right. Every step costs 1.
    """

    force: Setting = setting(0.001, low=0, help="acceleration by the engine")
    gravity: Setting = setting(0.0025, low=0, help="acceleration by the steepest slope")
    max_episode_steps: int | None = option(None, LIMIT_HELP)
    n_actions = 3
    bounds = ((LEFT_WALL, -TOP_SPEED), (GOAL, TOP_SPEED))

    def reset(self, noise: Noise) -> Car:
        return -0.6 + 0.2 * noise.uniform("position"), noise.full(0.0)

    def step(self, state: Car, action: Tensor, noise: Noise) -> tuple[Car, Tensor, Tensor]:
        position, velocity = state
        pull = sine(3 * position.abs() - math.pi / 2, reach=3 * -LEFT_WALL - math.pi / 2)  # -cos(3 * position)
        push = (action.int() - 1).to(velocity.dtype)
        velocity = (velocity + (push * self.force + pull * self.gravity)).clamp(-TOP_SPEED, TOP_SPEED)
        position = (position + velocity).clamp(LEFT_WALL, RIGHT_WALL)
        velocity = torch.where((position <= LEFT_WALL) & (velocity < 0), 0, velocity)
        return (position, velocity), noise.full(-1.0), position >= GOAL

    def observation(self, state: Car) -> Tensor:
        return torch.stack(state, 1)
