"""A result as a tidy table."""

import csv
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.config.checks import check_choice
from torchtd.errors import SettingError

if TYPE_CHECKING:
    import pandas

    from torchtd.results.result import Result

FORMULA = re.compile(r"'*\s*[=+\-@]")


def frame(result: "Result", what: str) -> "pandas.DataFrame":
    """A column for each coordinate, and then for each number. A curve of arrays has one for each element."""
    import pandas

    check_choice("what", what, ("curves", "summary"))
    grid, repeats = result.grid, len(result.bin_ends) if what == "curves" else 1
    columns: dict[str, Any] = {}
    for number, axis in enumerate(grid.axes):
        places = grid.places(number, np.arange(grid.size)).repeat(repeats)
        columns |= {labels.name: pandas.Series(labels.values).array[places] for labels in (axis, *axis.members)}
    if what == "summary":
        columns |= result.summary_arrays
        if result.has_greedy_return():
            greedy = result.greedy_return()
            columns |= {"greedy_return": greedy.values.ravel(), "finished": greedy["finished"].values.ravel()}
        return pandas.DataFrame(columns)
    columns[result.unit] = np.tile(result.bin_ends, grid.size)
    for name, curve in result.curve_arrays.items():
        for element in np.ndindex(curve.shape[2:]):
            columns["_".join(map(str, (name, *element)))] = curve[:, :, *element].ravel()
    return pandas.DataFrame(columns)


def write_csv(table: "pandas.DataFrame", path: str | os.PathLike[str]) -> None:
    """Text is quoted. What a spreadsheet would run as a formula also gets a ' in front."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    table = table.rename(columns=inert)
    for place, kind in enumerate(table.dtypes):
        if kind.kind not in "biuf":
            table.isetitem(place, table.iloc[:, place].astype("category").map(inert, na_action="ignore"))
    try:
        table.to_csv(Path(path).expanduser(), index=False, quoting=csv.QUOTE_NONNUMERIC)
    except OSError as error:
        raise SettingError(f"cannot write '{path}': {error}") from None
