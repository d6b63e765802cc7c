"""The experiment of figures 7.2, 12.3, 12.6 and 12.8: a rule's early error on the 19-state walk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import torchtd as td
from torchtd.experiments import Tables
from torchtd.experiments.book import chart, minima

ALPHAS = td.Sweep(np.r_[0:20, 20:201:4] / 200)  # finer where long returns have their best


def early_error(
    folder: Path,
    progress: bool | None,
    title: str,
    rule: td.Rule,
    published: Mapping[Any, tuple[float, float]],
) -> Tables:
    """`rule` sweeps ALPHAS and one more setting, for whose values `published` has the least error and its alpha."""
    result = td.train(td.envs.RandomWalk(19, rewards=(-1, 1)), rule, seeds=100, episodes=10, progress=progress)
    errors, setting = td.analysis.score(result, "rms", over="mean"), result.dims[1]
    with chart(folder / "error.png", title, xlim=(0, 1), ylabel="RMS error over the first 10 episodes") as ax:
        td.plot.error(errors, ylim=(0.25, 0.55), ax=ax)
    return {"minima": minima(setting, {value: errors.sel({setting: value}) for value in published}, published)}
