"""Environments, as batched tensor code."""

from torchtd.envs.base import Environment
from torchtd.envs.batch import Batch
from torchtd.envs.finite import FiniteMDP
from torchtd.envs.racetrack import Racetrack
from torchtd.envs.random_walk import RandomWalk

__all__ = ["Batch", "Environment", "FiniteMDP", "Racetrack", "RandomWalk"]
