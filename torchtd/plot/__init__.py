"""Pictures. Each function draws on the matplotlib axes or figure that it is given, or on a new one, and returns it."""

from torchtd.plot import racetrack
from torchtd.plot.learning_curves import curves
from torchtd.plot.racetrack import *  # noqa: F403
from torchtd.plot.sweeps import error, heatmap

__all__ = ["curves", "error", "heatmap"]
__all__ += racetrack.__all__
