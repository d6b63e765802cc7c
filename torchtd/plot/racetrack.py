"""A track, episodes on it, and a policy over it."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torchtd.envs import Racetrack
from torchtd.envs.racetrack import ACCELERATIONS
from torchtd.episodes import Episodes
from torchtd.errors import SettingError
from torchtd.plot.style import axes_or_new, legend, new_figure
from torchtd.policies import Policy, table_by_state
from torchtd.settings import check_kind

__all__ = ["episodes", "policy", "track"]

CELLS = {"wall": "#3b4252", "road": "#f2f2f2", "start": "#56b4e9", "finish": "#009e73"}
# In the order of ACCELERATIONS: reds slow the car's climb and blues speed it up; darker is further right.
ACTIONS = ("#fcbba1", "#fb6a4a", "#a50f15", "#fff3b0", "#e9c46a", "#9c7a1e", "#c6dbef", "#6baed6", "#08519c")
ARROWS = "↙↓↘←·→↖↑↗"
CAR = "#d55e00"
COLUMNS = 8
BESIDE = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}


def track(env: Racetrack, *, ax: Axes | None = None) -> Axes:
    ax = _draw(env, axes_or_new(ax, (4.5, 7)))
    legend(ax, [Patch(facecolor=colour, edgecolor="gray", label=name) for name, colour in CELLS.items()], **BESIDE)
    return ax


def episodes(
    env: Racetrack,
    runs: Episodes | Sequence[Episodes],
    titles: Sequence[str] | None = None,
    *,
    figure: Figure | None = None,
) -> Figure:
    """One panel for each episode that `td.rollout` recorded on this track. A cross marks a step that crashed."""
    paths = [
        (run.state[start : start + length], run.reward[start : start + length])
        for run in ([runs] if isinstance(runs, Episodes) else runs)
        for start, length in zip(run.starts, run.lengths, strict=True)
    ]
    titles = [f"episode {number}" for number in range(len(paths))] if titles is None else titles
    if not 0 < len(paths) <= COLUMNS**2 or len(titles) != len(paths):
        raise SettingError(f"pass 1 to {COLUMNS**2} episodes and a title for each; got {len(paths)} and {len(titles)}")
    columns, rows = min(len(paths), COLUMNS), math.ceil(len(paths) / COLUMNS)
    figure = new_figure((1.6 * columns, 4.2 * rows)) if figure is None else figure
    for place, ((states, rewards), title) in enumerate(zip(paths, titles, strict=True)):
        ax = _draw(env, figure.add_subplot(rows, columns, place + 1))
        row, column = env.cells[states].T
        ax.plot(column, row, ".-", color=CAR, linewidth=1, markersize=4)
        ax.plot(column[rewards == env.crash_reward], row[rewards == env.crash_reward], "x", color="black", markersize=4)
        ax.set_title(f"{title}\nreturn {rewards.sum():g}", fontsize="small", parse_math=False)
        ax.set_axis_off()
    return figure


def policy(env: Racetrack, policy: Policy, *, ax: Axes | None = None) -> Axes:
    """The likeliest acceleration in each cell, over the cell's velocities. A cell with no preference stays blank."""
    ax = _draw(env, axes_or_new(ax, (5, 7)))
    check_kind("policy", policy, Policy, "result.policy()")
    chances = np.zeros((*env.grid.shape, len(ACCELERATIONS)))
    np.add.at(chances, tuple(env.states[:, :2].T), table_by_state(policy, env.model()))
    likeliest = np.ma.masked_where(np.ptp(chances, axis=2) < 1e-9, chances.argmax(2))
    ax.imshow(likeliest, cmap=ListedColormap(ACTIONS), vmin=-0.5, vmax=len(ACTIONS) - 0.5, interpolation="nearest")
    labels = [f"{arrow}  {up:+d}, {right:+d}" for arrow, (up, right) in zip(ARROWS, ACCELERATIONS, strict=True)]
    patches = [Patch(color=colour, label=label) for colour, label in zip(ACTIONS, labels, strict=True)]
    legend(ax, patches, title="acceleration\n(up, right)", **BESIDE)
    return ax


def _draw(env: Racetrack, ax: Axes) -> Axes:
    if not isinstance(env, Racetrack):
        raise SettingError(f"env must be a Racetrack, got {type(env).__name__}")
    ax.imshow(env.grid, cmap=ListedColormap(list(CELLS.values())), vmin=0, vmax=len(CELLS) - 1, interpolation="nearest")
    ax.set(xlabel="column", ylabel="row")
    return ax
