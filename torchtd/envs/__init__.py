"""Environments, as batched tensor code."""

from torchtd.envs import racetrack
from torchtd.envs.base import Environment
from torchtd.envs.batch import Batch
from torchtd.envs.finite import FiniteMDP
from torchtd.envs.racetrack import *  # noqa: F403
from torchtd.envs.random_walk import RandomWalk

__all__ = ["Batch", "Environment", "FiniteMDP", "RandomWalk"]
__all__ += racetrack.__all__
