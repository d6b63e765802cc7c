"""The experiments of figures 10.2, 10.4, 12.10 and 12.11: greedy control of the mountain car with 8 tilings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from xarray import DataArray

import torchtd as td
from torchtd.experiments.book import chart
from torchtd.plot.style import add_notes

TILINGS = 8
RUNS = 100
FEW = 5  # failed runs; with more, the mean of the rest would flatter a step size


def alphas(low: float, high: float, step: float = 0.1) -> td.Sweep:
    """Step sizes by their sum over the tilings, as the book gives them."""
    return td.Sweep(np.arange(low, high + step / 2, step).round(6) / TILINGS)


def drive(rule: td.Rule, episodes: int, progress: bool | None) -> td.Result:
    tiles, greedy = td.Tiles(tilings=TILINGS, tiles=8), td.EpsilonGreedy(0)
    car = td.envs.MountainCar()
    return td.train(
        car, rule, policy=greedy, features=tiles, seeds=RUNS, episodes=episodes, bins=episodes, progress=progress
    )


def early_scores(
    folder: Path,
    progress: bool | None,
    title: str,
    rules: Mapping[Any, td.Rule],
    *,
    label: str = "{}",
    metric: str = "length",
    episodes: int = 50,
    ylim: tuple[float, float],
) -> dict[Any, DataArray]:
    """Draw a line for each rule, which sweeps its own step sizes. Returns the lines, with alpha times the tilings."""
    lines, what = {}, {"length": "steps", "return": "reward"}[metric]
    across, up = f"α × number of tilings ({TILINGS})", f"{what} per episode, over the first {episodes}"
    with chart(folder / f"{what}.png", title, xlabel=across, ylabel=up) as ax:
        for name, rule in rules.items():
            scores = td.analysis.score(drive(rule, episodes, progress), metric, over="mean")
            lines[name] = scores.assign_coords(alpha=scores.alpha * TILINGS)
            td.plot.error(lines[name], ylim=ylim, label=label.format(name), ax=ax)
            failed = scores.isnull().sum("seed")
            if ((failed > 0) & (failed <= FEW)).any():
                others = scores.mean("seed").where(failed <= FEW)
                ax.plot(lines[name].alpha, others, ":", color=ax.lines[-1].get_color())
                add_notes(ax, [f"dotted: the mean of the other learners, where no more than {FEW} failed"])
    return lines
