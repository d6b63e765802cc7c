"""A result as a tidy table."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.errors import SettingError
from torchtd.settings import check_choice

if TYPE_CHECKING:
    import pandas

    from torchtd.result import Result

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell

    words = {name: column.map(as_text) for name, column in table.items() if column.dtype.kind not in "biuf"}
    try:
        table.assign(**words).rename(columns=as_text).to_csv(Path(path).expanduser(), index=False)
    except OSError as error:
        raise SettingError(f"cannot write '{path}': {error}") from None
