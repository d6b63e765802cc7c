"""What the commands that train do alike."""

import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

import torchtd as td
from torchtd.cli.output import show, write_csv


def report(learn: Callable[[], td.Result], folder: Path) -> pd.DataFrame:
    """Run `learn`, which saves into `folder`. Add the table and the pictures, and print the table."""
    began = time.perf_counter()
    result = learn()
    steps, seconds = result.summary["steps"].sum().item(), time.perf_counter() - began
    table = td.analysis.table(result)
    write_csv(table, folder / "table.csv")
    from torchtd.plot.files import write_pictures

    write_pictures(result, folder)
    print(f"{result.grid.size:,} learner(s), {steps:,} steps, {seconds:.1f} s, {result.engine} engine\n")
    show(table)
    print(f"\nwrote {folder}")
    return table
