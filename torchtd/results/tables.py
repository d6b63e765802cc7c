"""A result as a tidy table."""

import csv
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.config.grid import Grid
from torchtd.errors import SettingError

if TYPE_CHECKING:
    import pandas

FORMULA = re.compile(r"'*\s*[=+\-@]")


def by_learner(grid: Grid, columns: dict[str, np.ndarray], repeats: int = 1) -> "pandas.DataFrame":
    """A column for each coordinate, and then these, with `repeats` rows per learner."""
    import pandas

    coordinates: dict[str, Any] = {}
    for number, axis in enumerate(grid.axes):
        places = grid.places(number, np.arange(grid.size)).repeat(repeats)
        coordinates |= {labels.name: pandas.Series(labels.values).array[places] for labels in (axis, *axis.members)}
    return pandas.DataFrame(coordinates | columns)


def by_bin(grid: Grid, unit: str, bin_ends: np.ndarray, curves: dict[str, np.ndarray]) -> "pandas.DataFrame":
    """A curve of arrays has a column for each element."""
    columns = {unit: np.tile(bin_ends, grid.size)}
    for name, curve in curves.items():
        for element in np.ndindex(curve.shape[2:]):
            columns["_".join(map(str, (name, *element)))] = curve[:, :, *element].ravel()
    return by_learner(grid, columns, len(bin_ends))


def write_csv(table: "pandas.DataFrame", path: str | os.PathLike[str]) -> None:
    """Text is quoted. What a spreadsheet would run as a formula also gets a ' in front."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    table = table.rename(columns=inert)
    for place, kind in enumerate(table.dtypes):
        if kind.kind not in "biuf":
            table.isetitem(place, table.iloc[:, place].astype("category").map(inert, na_action="ignore"))
    try:
        table.to_csv(Path(os.path.expanduser(path)), index=False, quoting=csv.QUOTE_NONNUMERIC)
    except OSError as error:
        raise SettingError(f"cannot write '{path}': {error}") from None
