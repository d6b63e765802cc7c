"""Numbers from results. A learner that diverged or got stuck makes its mean NaN, and is never left out of one."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.errors import SettingError
from torchtd.result import Result
from torchtd.settings import check_choice, check_kind

if TYPE_CHECKING:
    import pandas
    import xarray


def failed(result: Result) -> "xarray.DataArray":
    """Which learners diverged or got stuck."""
    return result.summary["diverged"] | result.summary["stuck"]


def metrics(result: Result) -> list[str]:
    """The names of the curves that have one number a bin."""
    return [name for name, array in result.curve_arrays.items() if array.ndim == 2]


def curve(result: Result, metric: str | None = None) -> "xarray.DataArray":
    """One recorded curve. The default is "rms" where it was recorded, and otherwise the first."""
    check_kind("result", result, Result, "what td.train returns")
    names = metrics(result)
    if not names:
        raise SettingError("this run recorded no curve with one number a bin")
    metric = metric or ("rms" if "rms" in names else names[0])
    check_choice("metric", metric, names)
    return result.curves[metric]


def score(result: Result, metric: str | None = None, over: str = "final") -> "xarray.DataArray":
    """One number a learner: the last point of its curve, or with over="mean" the mean of its points."""
    check_choice("over", over, ("final", "mean"))
    points = curve(result, metric)
    if over == "mean":
        return points.mean(result.unit).where(~failed(result))
    array = points.values.reshape(result.grid.size, -1)
    last = array.shape[1] - 1 - (~np.isnan(array[:, ::-1])).argmax(1)  # a bin in which no episode ended is empty
    return result.label(array[np.arange(len(array)), last]).rename(points.name).where(~failed(result))


def table(result: Result) -> "pandas.DataFrame":
    """One row for each combination of settings: means over the seeds, and counts of the learners that failed."""
    import pandas
    import xarray

    means: dict[str, Any] = {name: result.summary[name] for name in ("steps", "episodes")}
    means |= {f"final {name}": score(result, name) for name in ("return", "rms") if name in result.curve_arrays}
    if result.has_greedy_return():
        means["greedy return"] = result.greedy_return().drop_vars("finished").where(~failed(result))
    repeats = result.dims[-1]
    columns = xarray.Dataset(means).mean(repeats, skipna=False)
    columns = columns.merge(result.summary[["diverged", "stuck"]].sum(repeats))
    if len(result.dims) == 1:
        return pandas.DataFrame({name: [column.item()] for name, column in columns.items()})
    return columns.to_dataframe(result.dims[:-1]).reset_index()
