"""torchtd export"""

import os
from collections.abc import Sequence

import torchtd as td
from torchtd.cli.commands.run import is_experiment
from torchtd.cli.common import is_begun
from torchtd.cli.output import stacked
from torchtd.cli.parser import Parser, path
from torchtd.errors import SettingError
from torchtd.results.tables import write_csv


def main(argv: Sequence[str]) -> None:
    parser = Parser("export", "Write a run or an experiment as a tidy CSV table.")
    parser.add_argument("run", type=path, metavar="RUN", help="its folder")
    rows = "a row for each learner and bin (the default), or for each learner"
    parser.add_argument("what", nargs="?", choices=("curves", "summary"), default="curves", help=rows)
    parser.add_argument("--out", type=path, metavar="FILE", help="a new file (default: RUN/curves.csv or summary.csv)")
    arguments = parser.read(argv)
    folder, what = arguments["run"], arguments["what"]
    file = arguments.get("out", folder / f"{what}.csv")
    if os.path.lexists(file):
        raise SettingError(f"'{file}' exists, and is never written over: choose another with --out")
    if is_experiment(folder):
        if not (folder / "table.csv").exists():
            raise SettingError(f"the experiment in '{folder}' is not finished: resume it first")
        table = stacked({run.name: td.load(run).to_frame(what) for run in sorted(folder.iterdir()) if is_begun(run)})
    else:
        table = td.load(folder).to_frame(what)
    write_csv(table, file)
    print(f"wrote {len(table):,} rows to {file}")
