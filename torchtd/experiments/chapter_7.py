"""Sutton & Barto (2018), chapter 7. A model read the published values off the figure."""

from pathlib import Path

import torchtd as td
from torchtd.experiments import Tables
from torchtd.experiments.long_walk import ALPHAS, early_error


def figure_7_2(folder: Path, progress: bool | None) -> Tables:
    published = {1: (0.346, 0.82), 2: (0.280, 0.58), 4: (0.266, 0.37), 8: (0.279, 0.22)}
    published |= {16: (0.312, 0.135), 32: (0.360, 0.08), 64: (0.413, 0.05), 128: (0.459, 0.03)}
    rule = td.NStepTD(ALPHAS, n=td.Sweep([*published, 256, 512]))
    return early_error(folder, progress, "Figure 7.2: n-step TD on the 19-state walk", rule, published)
