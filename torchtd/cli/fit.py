"""torchtd fit"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import torchtd as td
from torchtd.cli.building import Builder
from torchtd.cli.fields import listed
from torchtd.cli.flags import add_fields, add_role, read_with_parts
from torchtd.cli.options import Fitting, keywords
from torchtd.cli.output import add_output, add_quiet, folder_for, folder_name, show, write_csv
from torchtd.cli.parsing import Parser

DESCRIPTION = """Learn values from logged episodes.

FILE is a CSV with a row for each step, and the columns episode, state, reward and optionally action.
Name RULE and --features before --help to see their own flags."""
MAX_POINTS = 10_000  # of a continuous state, in values.csv


def main(argv: Sequence[str]) -> None:
    parser = Parser("fit", DESCRIPTION, usage="torchtd fit FILE RULE [options]")
    parser.add_argument("file", type=Path, metavar="FILE", help="the log")
    add_role(parser, "rule")
    add_role(parser, "--features", " (default: table)")
    parser.add_argument("--state", type=listed, metavar="X,Y", help="the columns of a continuous state")
    parser.add_argument("--decimal", metavar=".|,", help="the decimal mark, where the numbers leave it in doubt")
    add_fields(parser, Fitting)
    add_output(parser, "runs/FILE-RULE")
    add_quiet(parser)
    arguments, builder = read_with_parts(parser, argv, ["rule", "features"]), Builder()
    settings = builder.parts(arguments) | keywords(Fitting, arguments, builder)
    folder = folder_for(arguments, Path("runs", folder_name(arguments["file"].stem, arguments["rule"]["name"])))
    episodes = td.Episodes.read_csv(arguments["file"], state=arguments.get("state"), decimal=arguments.get("decimal"))
    result = td.fit(episodes, **settings, out=folder, progress=arguments.get("progress"))
    table = _values(result, episodes, arguments.get("state", []))
    write_csv(table, folder / "values.csv")
    print(f"{len(episodes):,} episode(s), {len(episodes.reward):,} steps, {result.grid.size:,} learner(s)\n")
    show(table)
    if diverged := result.summary["diverged"].sum().item():
        print(f"\n{diverged:,} learner(s) diverged: try a smaller --alpha")
    print(f"\nwrote {folder}")


def _values(result: td.Result, episodes: td.Episodes, coordinates: list[str]) -> pd.DataFrame:
    """A row for each learner, state and action, under the log's own labels."""
    if episodes.states is None:
        points = episodes.state[:: -(-len(episodes.state) // MAX_POINTS)]
        states = pd.DataFrame(points, columns=coordinates).drop_duplicates()
        values = result.predict(states.to_numpy(copy=True))
    else:
        states, values = pd.DataFrame({"state": episodes.states}), result.values
    learners = (
        result.summary["diverged"].to_dataframe().reset_index().drop(columns=["seed", "diverged"], errors="ignore")
    )
    table = learners.merge(states, how="cross", suffixes=("", "_state"))
    if result.actions:
        table = table.merge(pd.DataFrame({"action": result.actions}), how="cross")
    table["value"] = values.cpu().numpy().ravel()
    if episodes.states is None or result.visits is None:
        return table
    table["visits"] = np.resize(result.visits.numpy().ravel(), len(table))
    return table[table["visits"] > 0]  # the log says nothing of the others
