"""Pictures. Each function draws on the matplotlib axes or figure that it is given, or on a new one, and returns it."""

from torchtd.plot.learning import curves, error
from torchtd.plot.racetrack import episodes, policy, track

__all__ = ["curves", "episodes", "error", "policy", "track"]
