"""Sutton & Barto (2018), chapter 8."""

from pathlib import Path

import pandas as pd

import torchtd as td
from torchtd.experiments import Tables
from torchtd.experiments.book import chart, compared

SHORTEST = 14  # steps through the maze


def figure_8_2(folder: Path, progress: bool | None) -> Tables:
    published = {0: 25, 5: 5, 50: 3}  # episodes until the path is near the shortest, by planning steps
    rule = td.DynaQ(0.1, planning=td.Sweep(list(published)))
    steps = td.train(td.envs.DynaMaze(), rule, seeds=30, episodes=50, progress=progress).curves["length"]
    with chart(folder / "steps.png", "Figure 8.2: Dyna-Q in a maze", ylabel="steps per episode", xlim=(2, 50)) as ax:
        for planning in published:
            later = steps.sel(planning=planning, episode=slice(2, None))
            td.plot.curves(later, ylim=(0, 850), label=f"{planning} planning steps", ax=ax)
    near = (steps.mean("seed") < 2 * SHORTEST).idxmax("episode")
    columns = {"planning": list(published), f"first episode under {2 * SHORTEST} steps": near}
    return {
        "near-optimal": pd.DataFrame(columns | {"published": published.values()}),
        "first-episode": compared({"steps": (steps.sel(planning=0, episode=1), 1700)}),
    }
