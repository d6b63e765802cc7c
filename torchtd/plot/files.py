"""Pictures as files, drawn without a window."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from torchtd import analysis
from torchtd.envs import Racetrack
from torchtd.plot import learning, racetrack, sweeps
from torchtd.plot.style import label_of
from torchtd.result import Result


@contextlib.contextmanager
def picture(path: Path, width: float = 7, height: float = 4.5) -> Iterator[Figure]:
    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    figure.savefig(path, dpi=130)


def write_pictures(result: Result, folder: Path) -> None:
    """Each curve, the score against each swept setting, and on a racetrack the first sound learner's policy."""
    metrics = analysis.metrics(result)
    for metric in metrics:
        with picture(folder / f"{_file_name(metric)}.png") as figure:
            learning.curves(result, metric, ax=figure.add_subplot())
    for dim in result.dims[:-1] if metrics else ():
        with picture(folder / f"against-{_file_name(dim)}.png") as figure:
            sweeps.error(result, dim, ax=figure.add_subplot())
    env, sound = result.settings.env, (~result.summary_arrays["diverged"]).nonzero()[0]
    if isinstance(env, Racetrack) and result.n_actions and result.stored_weights is not None and len(sound):
        where = result.grid.coordinates(int(sound[0]))
        with picture(folder / "policy.png", 5, 7) as figure:
            ax = racetrack.policy(env, result.policy(**where), ax=figure.add_subplot())
            ax.set_title(label_of(where), fontsize="small", parse_math=False)


def _file_name(name: str) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in name)
