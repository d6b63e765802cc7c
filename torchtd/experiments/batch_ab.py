"""Sutton & Barto (2018), example 6.4: one episode A, 0, B, 0; six of B, 1; and one of B, 0."""

from pathlib import Path

import pandas as pd
import torch

import torchtd as td
from torchtd.plot.files import picture


def episodes() -> td.Episodes:
    steps = [(0, "A", 0), (0, "B", 0), *((number, "B", 1) for number in range(1, 7)), (7, "B", 0)]
    return td.Episodes.from_frame(pd.DataFrame(steps, columns=["episode", "state", "reward"]))


def run(folder: Path, progress: bool | None) -> dict[str, pd.DataFrame]:
    rules = {"batch TD(0)": td.TD(), "batch Monte Carlo": td.MonteCarlo()}
    values = [
        td.fit(episodes(), rule, update="batch", dtype=torch.float64).values[0].tolist() for rule in rules.values()
    ]
    table = pd.DataFrame(values, index=pd.Index(rules, name="rule"), columns=["V(A)", "V(B)"])
    with picture(folder / "values.png", 5, 3.5) as figure:
        ax = figure.add_subplot(ylabel="value", ylim=(0, 1))
        for shift, (name, row) in zip((-0.2, 0.2), table.iterrows(), strict=True):
            ax.bar_label(ax.bar([shift, 1 + shift], row, 0.4, label=name), fmt="%.2f")
        ax.set_xticks([0, 1], table.columns)
        ax.legend(frameon=False, ncols=2)
    return {"values": table.assign(**{"published V(A)": [0.75, 0.0], "published V(B)": 0.75}).reset_index()}
