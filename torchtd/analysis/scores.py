"""One number for each learner, and a table of their means."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from torchtd.analysis.intervals import blocks, centre
from torchtd.config.axes import Axis
from torchtd.config.checks import check_choice
from torchtd.config.sweep import plain
from torchtd.errors import SettingError
from torchtd.results.result import Result, check_result
from torchtd.step.curves import MEANS

if TYPE_CHECKING:
    import pandas
    import xarray

Scores: TypeAlias = "Result | xarray.DataArray"

ERRORS = ("rms", "ve", "pbe")
RETURNS = ("return", "greedy_return")
REPEATS = ("seed", "dataset")


def failed(result: Result) -> "xarray.DataArray":
    """Which learners diverged or got stuck."""
    check_result(result)
    return result.summary["diverged"] | result.summary["stuck"]


def metrics(result: Result) -> list[str]:
    """The names of the curves that have one number a bin."""
    check_result(result)
    return [name for name, array in result.curve_arrays.items() if array.ndim == 2]


def curve(result: Result, metric: str | None = None) -> "xarray.DataArray":
    """One recorded curve. The default is an error ("rms", "ve" or "pbe") if one was recorded, or else the first."""
    names = metrics(result)
    if not names:
        raise SettingError("this run recorded no curve with one number a bin")
    metric = metric or next(name for name in (*ERRORS, *names) if name in names)
    check_choice("metric", metric, names)
    return result.curves[metric]


def score(result: Result, metric: str | None = None, over: str | None = "final") -> "xarray.DataArray":
    """One number a learner, or NaN if it diverged or got stuck.

    Args:
        metric: A recorded curve, or "greedy_return".
        over: "final" is the curve's last point, and "mean" its mean over the run. For returns and lengths, both
            pass over bins in which no episode ended. None keeps the whole curve.
    """
    if metric == "greedy_return" and metric not in metrics(result):
        return result.greedy_return().drop_vars("finished").where(~failed(result))
    points, lost = curve(result, metric), failed(result)
    if over is None:
        return points.where(~lost) if lost.any() else points
    check_choice("over", over, ("final", "mean"))
    array, widths = result.curve_arrays[str(points.name)], np.diff(result.bin_ends, prepend=0).astype(np.float64)
    numbers = np.empty(len(array))
    for block in blocks(*array.shape):
        rows, present = array[block], ~np.isnan(array[block]) | (points.name not in MEANS)
        if over == "final":
            numbers[block] = rows[np.arange(len(rows)), -1 - present[:, ::-1].argmax(1)]
        else:
            with np.errstate(all="ignore"):
                numbers[block] = np.where(present, rows, 0) @ widths / (present @ widths)
    numbers[lost.values.ravel()] = np.nan
    return result.label(numbers).rename(points.name).assign_attrs(kind=over)


def table(result: Result) -> "pandas.DataFrame":
    """One row for each combination of settings: means over the seeds, and counts of the learners that failed."""
    import pandas
    import xarray

    shown = [name for name in metrics(result) if name not in ("length", "episodes")]
    means: dict[str, Any] = {name: result.summary[name] for name in ("steps", "episodes")}
    means |= {f"final {name}": score(result, name) for name in shown}
    if result.has_greedy_return():
        means["greedy return"] = score(result, "greedy_return")
    repeats = result.dims[-1]
    columns = xarray.Dataset(means).mean(repeats, skipna=False)
    columns = columns.merge(result.summary[["diverged", "stuck"]].sum(repeats))
    if len(result.dims) == 1:
        return pandas.DataFrame({name: [column.item()] for name, column in columns.items()})
    frame = columns.to_dataframe(result.dims[:-1]).reset_index()
    return frame[[*(name for name in frame if name not in columns.data_vars), *columns.data_vars]]


def by_run(scores: Scores, metric: str | None, over: str | None) -> "xarray.DataArray":
    """A Result's scores, or the user's own array of them, with the seeds or datasets as the last axis."""
    import xarray

    data = score(scores, metric, over) if isinstance(scores, Result) else scores
    if not isinstance(data, xarray.DataArray):
        raise SettingError(f"scores must be a td.Result or an xarray.DataArray, got {type(data).__name__}")
    if metric is not None and data.name not in (metric, None):
        raise SettingError(f"metric is {metric!r}, but these scores are {data.name!r} already")
    if not data.size:
        raise SettingError("scores is empty")
    repeats = [dim for dim in data.dims if dim in REPEATS]
    data = (
        data.transpose(..., repeats[-1]) if repeats else data.drop_vars("seed", errors="ignore").expand_dims("seed", -1)
    )
    return data.assign_coords({dim: data[dim] for dim in data.dims if dim not in data.coords})


def single_scores(scores: Scores, metric: str | None, over: str) -> "xarray.DataArray":
    """As `by_run`, for choosing among settings, of which a curve's steps would count as one."""
    check_choice("over", over, ("final", "mean"))
    return by_run(scores, metric, over)


def per_setting(data: "xarray.DataArray", numbers: np.ndarray) -> "xarray.DataArray":
    """Put the axes of `data`, less its last, on `numbers`."""
    return data.isel({data.dims[-1]: 0}, drop=True).copy(data=numbers)


def merit(data: "xarray.DataArray", statistic: str, better: str | None) -> "xarray.DataArray":
    """Each setting's statistic, signed so that higher is better, and minus infinity where a learner has no score."""
    if better is None and data.name not in (*ERRORS, *RETURNS):
        raise SettingError(f"say which way is better for {data.name or 'these scores'}: better='higher' or 'lower'")
    better = better or ("lower" if data.name in ERRORS else "higher")
    check_choice("better", better, ("higher", "lower"))
    middle = centre(data.values, statistic)
    return per_setting(data, np.where(np.isfinite(middle), middle if better == "higher" else -middle, -np.inf))


def settings_of(data: "xarray.DataArray") -> dict[str, Hashable]:
    """The axis along which each swept setting varies. The settings of a random search share one."""
    return {str(name): axis.dims[0] for name, axis in data.coords.items() if axis.ndim == 1 and name not in REPEATS}


def searches(data: "xarray.DataArray") -> list[Hashable]:
    """The axes that only number the trials of a random search."""
    axes = list(settings_of(data).values())
    numbered = (dim for dim in data.dims if data[dim].dtype.kind in "iu" and "setting" not in data[dim].attrs)
    return [dim for dim in numbered if axes.count(dim) > 1]


def select(data: "xarray.DataArray", coordinates: Mapping[str, Any]) -> "xarray.DataArray":
    for name in coordinates.keys() - set(data.dims[:-1]):
        known = ", ".join(map(str, data.dims[:-1])) or "none"
        raise SettingError(f"{name} is not a swept axis of these scores, which have {known}")
    places = {name: Axis(name, data[name].values.tolist()).place(plain(value)) for name, value in coordinates.items()}
    return data.isel(places)
