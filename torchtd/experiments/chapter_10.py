"""Sutton & Barto (2018), chapter 10. A model read the published values off the figures."""

from pathlib import Path

import torchtd as td
from torchtd.experiments import Tables
from torchtd.experiments.book import chart, compared, minima
from torchtd.experiments.mountain_car import TILINGS, alphas, drive, early_scores


def figure_10_2(folder: Path, progress: bool | None) -> Tables:
    published = {0.1: 136, 0.2: 124, 0.5: 116}
    steps = drive(td.Sarsa(td.Sweep([alpha / TILINGS for alpha in published])), 500, progress).curves["length"]
    title, ticks, ends = "Figure 10.2: Sarsa on the mountain car", [100, 200, 400, 1000], {}
    with chart(folder / "steps.png", title, ylabel="steps per episode (log scale)", xlim=(0, 500)) as ax:
        for alpha, end in published.items():
            line, name = steps.sel(alpha=alpha / TILINGS), f"α = {alpha}/{TILINGS}"
            td.plot.curves(line, ylim=(100, 1000), label=name, ax=ax)
            ends[f"{name}, steps in the last 20 episodes"] = line[:, -20:].mean("episode"), end
        ax.set(yscale="log", yticks=ticks, yticklabels=ticks)
        ax.minorticks_off()
    return {"ends": compared(ends)}


def figure_10_4(folder: Path, progress: bool | None) -> Tables:
    published = {1: (229, 1.4), 2: (227, 1.1), 4: (222, 0.87), 8: (226, 0.57), 16: (234, 0.33)}
    shown = {1: (0.4, 1.7), 2: (0.3, 1.7), 4: (0.2, 1.5), 8: (0.1, 1.0), 16: (0.1, 0.7)}
    rules = {n: td.NStepSarsa(alphas(*ends), n=n) for n, ends in shown.items()}
    title = "Figure 10.4: n-step Sarsa on the mountain car"
    lines = early_scores(folder, progress, title, rules, label="n = {}", ylim=(210, 300))
    return {"minima": minima("n", lines, published, "8 * alpha")}
