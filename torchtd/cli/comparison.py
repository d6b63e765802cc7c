"""A picture for each environment of an experiment, with its rules side by side."""

from collections import defaultdict
from pathlib import Path

import numpy as np

import torchtd as td
from torchtd.analysis.scores import merit, settings_of
from torchtd.cli.experiment_file import Run
from torchtd.config.component import sweeps_in


class Comparison:
    def __init__(self) -> None:
        self._best: dict[tuple[str, str, str], dict[str, td.Result]] = defaultdict(dict)  # by env, metric and unit

    def add(self, run: Run, result: td.Result) -> None:
        """Keep the setting whose curve has the best mean."""
        from torchtd.plot.style import label_of

        metric = next((name for name in ("rms", "return") if name in result.curve_arrays), None)
        if metric is None or any(sweeps_in(run.settings["env"])):  # the best environment is only the easiest
            return
        scores = td.analysis.score(result, metric, over="mean")
        merits = merit(scores, "mean", None)
        best = merits[np.unravel_index(merits.values.argmax(), merits.shape)]
        setting = label_of({name: best[name].item() for name in settings_of(scores)})
        chosen = result.sel(**{dim: best[dim].item() for dim in result.dims[:-1]})
        self._best[run.env, metric, result.unit][f"{run.rule} {setting}".strip()] = chosen

    def draw(self, folder: Path) -> None:
        from torchtd.plot.files import picture

        for (env, metric, unit), results in self._best.items():
            if len(results) > 1:
                with picture(folder / f"{env}-{metric}-by-{unit}.png") as figure:
                    figure.suptitle(f"{env}: each rule at its best setting on these seeds", parse_math=False)
                    ax = figure.add_subplot()
                    for label, result in results.items():
                        td.plot.curves(result, metric, label=label, ax=ax)
