"""Published experiments, each a short use of the public interface."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from torchtd.errors import SettingError
from torchtd.folders import claimed

if TYPE_CHECKING:
    import pandas

EXPERIMENTS = {
    "random-walk": "Sutton (1988), figures 3, 4 and 5: TD(λ) on 100 sets of ten five-state walks",
    "batch-ab": "Sutton & Barto, example 6.4: batch TD and batch Monte Carlo disagree on eight episodes",
    "racetrack": "a million episodes of Q-learning, then Q-learning, Sarsa and Monte Carlo against the optimum",
}


def reproduce(name: str, out: str | os.PathLike[str], progress: bool | None = None) -> dict[str, "pandas.DataFrame"]:
    """Run an experiment, write its pictures and tables into a new or empty folder, and return the tables by name."""
    if name not in EXPERIMENTS:
        raise SettingError(f"there is no experiment {name!r}; choose from {', '.join(EXPERIMENTS)}")
    with claimed(out) as folder:
        tables = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").run(folder, progress)
        for title, table in tables.items():
            table.to_csv(Path(folder, f"{title}.csv"), index=False)
    return tables
