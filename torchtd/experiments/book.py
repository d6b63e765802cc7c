"""How the figures of Sutton & Barto (2018) are drawn, and set beside the published numbers."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from xarray import DataArray

from torchtd.plot.files import picture


@contextlib.contextmanager
def chart(path: Path, title: str, width: float = 7, **properties: Any) -> Iterator[Axes]:
    """Axes to draw on. `properties` replace the plots' own labels. The lines' points are written as a table too."""
    with picture(path, width) as figure:
        ax = figure.add_subplot(title=title)
        yield ax
        ax.set(**properties)
    named = {str(line.get_label()): line for line in ax.lines if not str(line.get_label()).startswith("_")}
    lines = [pd.DataFrame({"line": name, "x": line.get_xdata(), "y": line.get_ydata()}) for name, line in named.items()]
    pd.concat(lines).to_csv(path.with_name(f"{path.stem}-lines.csv"), index=False)


def beside(runs: DataArray | float, published: float) -> dict[str, float]:
    """The mean over the seeds, or an exact value, and the number that it should agree with. A failure makes it NaN."""
    scores = np.asarray(runs)
    error = scores.std(ddof=1) / scores.size**0.5 if scores.ndim else 0
    return {"torchtd": float(f"{scores.mean():.4g}"), "standard error": float(f"{error:.2g}"), "published": published}


def compared(quantities: Mapping[str, tuple[DataArray | float, float]]) -> pd.DataFrame:
    return pd.DataFrame({"quantity": name} | beside(*pair) for name, pair in quantities.items())


def points(scores: DataArray, along: str, published: Mapping[str, Mapping[Any, float]]) -> pd.DataFrame:
    """Each rule's scores at the places along an axis that have a published value."""
    return pd.DataFrame(
        {"rule": rule, along: place} | beside(scores.sel({"rule": rule, along: place}), value)
        for rule, line in published.items()
        for place, value in line.items()
    )


def minima(
    name: str, lines: Mapping[Any, DataArray], published: Mapping[Any, tuple[float, float]], step: str = "alpha"
) -> pd.DataFrame:
    """The lowest point of each line of scores [alpha, seed], beside its published score and step size."""
    rows = []
    for value, (score, alpha) in published.items():
        best = lines[value].mean("seed", skipna=False).idxmin("alpha").item()
        steps = {f"best {step}": best, f"published {step}": alpha}
        rows.append({name: value} | beside(lines[value].sel(alpha=best), score) | steps)
    return pd.DataFrame(rows)
