"""Pictures of racetracks."""

from torchtd.plot.racetrack.gif import animation
from torchtd.plot.racetrack.maps import policy, track, values
from torchtd.plot.racetrack.paths import episodes, racing_line

__all__ = ["animation", "episodes", "policy", "racing_line", "track", "values"]
