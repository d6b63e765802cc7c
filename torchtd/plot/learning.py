"""Learning curves, and error against a setting."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes

from torchtd import analysis
from torchtd.errors import SettingError
from torchtd.plot.style import axes_or_new, colours, finish, label_of, name_of
from torchtd.result import Result
from torchtd.settings import check_choice

LINE_LIMIT = 100
REPEATS = ("seed", "dataset")


def curves(result: Result, metric: str | None = None, *, ax: Axes | None = None, label: str = "") -> Axes:
    """The mean curve of each combination of settings, with a band of one standard error over the seeds.

    A line is dotted where some learners have no number, and its label counts those that diverged or got stuck.
    Of more than 100 combinations, 100 evenly spread ones are drawn.
    """
    data = analysis.curve(result, metric)
    ax, seeds = axes_or_new(ax), result.grid.shape[-1]
    points = data.values.reshape(-1, seeds, len(result.bin_ends))
    failures = {name: result.summary[name].values.reshape(-1, seeds).sum(1) for name in ("diverged", "stuck")}
    dotted = False
    for place, coordinates, colour in _lines(data, result.dims[:-1]):
        present = np.isfinite(points[place])
        count, values = present.sum(0), np.where(present, points[place], 0).astype(np.float64)
        with np.errstate(all="ignore"):
            mean = values.sum(0) / count
            error = np.sqrt((present * (values - mean) ** 2).sum(0) / (count - 1) / count)
        failed = [f"{total[place]} of {seeds} {name}" for name, total in failures.items() if total[place]]
        text = ", ".join(filter(None, [label, label_of(coordinates), *failed]))
        whole = count == seeds
        alone = whole & ~np.append(whole[1:], False) & ~np.insert(whole[:-1], 0, False)
        shown = np.where(whole, mean, np.nan)
        (line,) = ax.plot(result.bin_ends, shown, ".-", markevery=alone.tolist(), color=colour, label=text)
        line.set(gid="named" if text else None, marker="." if alone.any() else "")
        ax.fill_between(result.bin_ends, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
        if not whole.all():
            ax.plot(result.bin_ends[count > 0], mean[count > 0], ":", color=line.get_color())
            dotted = True
    notes = ["dotted: some learners missing"] if dotted else []
    notes += [f"{total.sum():,} {name}" for name, total in failures.items() if total.any()]
    if len(points) > LINE_LIMIT:
        notes.append(f"{LINE_LIMIT} of {len(points):,} settings")
    if data.name == "rms":
        notes += _keep_in_view(ax, points[..., 0])
    finish(ax, result.unit, data.name, "; ".join(notes))
    return ax


def error(
    scores: Result | xarray.DataArray,
    x: str = "alpha",
    *,
    best: str | None = None,
    metric: str | None = None,
    over: str = "final",
    ax: Axes | None = None,
) -> Axes:
    """The mean score against the swept setting `x`, with a line for each value of the other swept settings.

    `scores` has one number a learner; a Result is scored by `analysis.score(result, metric, over)`. With `best`,
    each point takes the best value of that setting: the highest return, or the lowest of anything else. A cross at
    the top marks a point at which a learner failed.
    """
    data = analysis.score(scores, metric, over) if isinstance(scores, Result) else scores
    data = data.where(np.isfinite(data)).mean([dim for dim in data.dims if dim in REPEATS], skipna=False)
    if not data.dims:
        raise SettingError(f"there is no swept setting to plot the {name_of(data.name)} against")
    check_choice("x", x, [str(dim) for dim in data.dims])
    y = name_of(data.name or "error")
    if best is not None:
        check_choice("best", best, [str(dim) for dim in data.dims if dim != x])
        data = data.reduce(np.fmax.reduce if "return" in y else np.fmin.reduce, best)
        y = f"{y} at the best {name_of(best)}"
    data = data.transpose(..., x).sortby(x)
    ax, rows, note = axes_or_new(ax), data.values.reshape(-1, data.sizes[x]), ""
    for place, coordinates, colour in _lines(data, data.dims[:-1]):
        (line,) = ax.plot(data[x], rows[place], ".-", color=colour, label=label_of(coordinates))
        line.set_gid("named" if coordinates else None)
        if (missing := data[x].values[np.isnan(rows[place])]).size:
            ax.plot(
                missing, np.full(len(missing), 0.98), "x", color=line.get_color(), transform=ax.get_xaxis_transform()
            )
            note = "×: a learner diverged, got stuck or has no score"
    beyond = _keep_in_view(ax, rows) if data.name in ("rms", None) else []
    finish(ax, x, y, "; ".join(filter(None, [note, *beyond])))
    return ax


def _keep_in_view(ax: Axes, typical: np.ndarray) -> list[str]:
    """An error that explodes would flatten every other line, so it runs off the top. Returns a note if one does."""
    positive = typical[typical > 0]
    top = 3 * float(np.quantile(positive, 0.25, method="lower")) if positive.size else np.inf
    if not ax.dataLim.ymax > 10 * top:
        return []
    ax.set_ylim(0, top)
    return ["some errors are off the scale"]


def _lines(data: xarray.DataArray, dims: tuple[Any, ...]) -> Iterator[tuple[int, dict[Any, Any], Any]]:
    """The number, the coordinates and the colour of each line to draw."""
    combinations = list(itertools.product(*(data[dim].values.tolist() for dim in dims)))
    places = np.unique(np.linspace(0, len(combinations) - 1, min(len(combinations), LINE_LIMIT)).round().astype(int))
    for place, colour in zip(places.tolist(), colours(len(places)), strict=True):
        yield place, dict(zip(dims, combinations[place], strict=True)), colour
