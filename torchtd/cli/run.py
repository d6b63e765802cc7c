"""torchtd run"""

import functools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

import torchtd as td
from torchtd.cli.experiment_files import read_experiment
from torchtd.cli.flags import add_fields
from torchtd.cli.names import imported
from torchtd.cli.options import Training
from torchtd.cli.output import add_output, add_quiet, folder_for, folder_name, write_csv
from torchtd.cli.parsing import Parser
from torchtd.cli.running import report
from torchtd.folders import claimed

DESCRIPTION = """Train every environment of an experiment file with every rule. Flags override the file.

  seeds = 30
  episodes = 500
  env = "cliff-walking"

  [[rule]]
  name = "sarsa"
  alpha = [0.1, 0.5]"""
COPY = "experiment.toml"


def main(argv: Sequence[str]) -> None:
    parser = Parser("run", DESCRIPTION, usage="torchtd run FILE [options]")
    parser.add_argument("file", type=Path, metavar="FILE", help="the experiment, in TOML")
    parser.add_argument("--import", action="append", metavar="MODULE", help="a module whose classes the file may name")
    add_fields(parser, Training)
    add_output(parser, "the file's out, or runs/FILE")
    add_quiet(parser)
    arguments = parser.read(argv)
    file, imports = arguments["file"].expanduser(), {name: imported(name) for name in arguments.get("import", ())}
    experiment = read_experiment(file, imports, arguments)
    if experiment.out:
        arguments.setdefault("out", experiment.out)
    with claimed(folder_for(arguments, Path("runs", folder_name(file.stem)))) as folder:
        (folder / COPY).write_text(experiment.text, encoding="utf-8")
        tables = []
        for run in experiment.runs:
            print(f"== {run.env}, {run.rule}")
            out = folder / run.folder
            tables.append(
                report(functools.partial(td.train, **run.settings, out=out, progress=arguments.get("progress")), out)
            )
            print()
        write_csv(pd.concat(tables), folder / "table.csv")
