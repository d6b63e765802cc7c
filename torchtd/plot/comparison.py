"""A picture for each task of an experiment, with its rules side by side."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from torchtd import analysis
from torchtd.analysis.scores import DISCOUNTED, default_metric, merit
from torchtd.analysis.selection import coordinates_of, leaders, settings_by_task
from torchtd.analysis.tasks import task_of
from torchtd.config.component import sweeps_in
from torchtd.errors import SettingError, warn
from torchtd.plot.files import picture
from torchtd.plot.learning_curves import curves
from torchtd.plot.style import add_notes, label_of, name_of
from torchtd.results.result import Result
from torchtd.results.serialize import alike


@dataclasses.dataclass
class _Panel:
    """The runs whose scores measure the same thing."""

    env: str
    metric: str
    unit: str
    task: dict[str, Any]
    runs: dict[str, Result] = dataclasses.field(default_factory=dict)  # by their labels
    notes: list[str] = dataclasses.field(default_factory=list)


class Comparison:
    """Keeps each rule's best setting as an experiment's runs finish, so that their other learners can be freed."""

    def __init__(self) -> None:
        self._panels: list[_Panel] = []

    def add(self, env: str, rule: str, result: Result) -> None:
        metric = next((name for name in ("rms", "return") if name in result.curve_arrays), None)
        if metric is None or any(sweeps_in(result.settings.env)):  # there may be thousands of layouts
            return
        by = DISCOUNTED if default_metric(result) == DISCOUNTED else metric
        try:
            scores = analysis.score(result, by, over="mean")
            tasks = settings_by_task(scores)
        except SettingError as error:
            warn(f"{rule} is left out of the comparison on {env}: {error}")
            return
        merits = merit(scores, "mean", None).values.ravel()
        for settings in tasks:
            tied = leaders(settings, merits)
            coordinates = coordinates_of(scores, tied[0])
            chosen = result.sel(**{dim: coordinates[dim] for dim in result.dims[:-1]})
            label = f"{rule} {label_of(coordinates)}".strip()
            panel = self._panel(env, metric, result.unit, task_of(chosen.settings, metric))
            if by == DISCOUNTED:
                panel.notes.append(f"{label}: {name_of(by)} {merits[tied[0]]:.4g}".replace("-inf", "unknown"))
            if len(tied) > 1:
                label += " (no setting has a score)" if np.isinf(merits[tied[0]]) else f" (a tie of {len(tied):,})"
            panel.runs[label] = chosen

    def draw(self, folder: Path) -> None:
        counts = Counter[str]()
        for panel in self._panels:
            if len(panel.runs) < 2:
                continue
            flat = all(analysis.curve(result).name == "length" for result in panel.runs.values())
            metric = "length" if flat else panel.metric
            name = f"{panel.env}-{metric}-by-{panel.unit}"
            counts[name] += 1
            with picture(folder / (f"{name}.png" if counts[name] == 1 else f"{name}-{counts[name]}.png")) as figure:
                figure.suptitle(f"{self._title(panel)}: each rule at its best setting on these seeds", parse_math=False)
                ax = figure.add_subplot()
                for label, result in panel.runs.items():
                    curves(result, metric, label=label, ax=ax)
                add_notes(ax, panel.notes)

    def _panel(self, env: str, metric: str, unit: str, task: dict[str, Any]) -> _Panel:
        for panel in self._panels:
            if (panel.env, panel.metric, panel.unit) == (env, metric, unit) and alike(panel.task, task):
                return panel
        self._panels.append(_Panel(env, metric, unit, task))
        return self._panels[-1]

    def _title(self, panel: _Panel) -> str:
        """The environment, and what tells this task from its others."""
        others = [other.task for other in self._panels if (other.env, other.metric) == (panel.env, panel.metric)]
        own = {name: value for name, value in panel.task.items() if not all(alike(value, o[name]) for o in others)}
        return label_of({"env": panel.env} | own)
