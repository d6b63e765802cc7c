"""Draws the README's picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import torchtd as td

figure = Figure(figsize=(11, 3.8), layout="constrained")
walk_panel, track_panel = figure.subfigures(1, 2, width_ratios=(5, 6))
left = walk_panel.add_subplot()

rule = td.TD(alpha=td.Sweep(np.linspace(0, 1, 101)), lam=td.Sweep([0, 0.4, 0.8, 0.9, 0.95, 0.99]))
walks = td.train(td.envs.RandomWalk(19, rewards=(-1, 1)), rule, seeds=100, episodes=10)
td.plot.error(walks, "alpha", over="mean", ylim=(0.25, 0.55), ax=left)
left.set_title(f"{walks.grid.size:,} TD(λ) learners on a random walk")

track = td.envs.Racetrack("hairpin", rules="course")
race = td.train(track, td.QLearning(td.LinearDecay(0.5, 0, steps=20_000)), envs=1024, steps=20_000)
td.plot.racing_line(track, race.policy(), figure=track_panel)
figure.savefig(Path(__file__).parents[1] / "docs" / "pictures" / "front.png", dpi=100)
