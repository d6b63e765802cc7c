"""A car steers by its acceleration from a start line to a finish line. Sutton & Barto (2018), exercise 5.12."""

from torchtd.envs.racetrack.env import Racetrack
from torchtd.envs.racetrack.physics import ACCELERATIONS as ACCELERATIONS

__all__ = ["Racetrack"]
