"""Pictures of racetracks."""

from torchtd.plot.racetrack.film import animation
from torchtd.plot.racetrack.lines import episodes, racing_line
from torchtd.plot.racetrack.maps import policy, track, values

__all__ = ["animation", "episodes", "policy", "racing_line", "track", "values"]
