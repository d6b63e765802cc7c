"""torchtd run"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torchtd as td
from torchtd.cli.common import add_import, add_oversight, is_begun, oversight, report, resumable
from torchtd.cli.experiment_file import BUDGETS, TRAIN_KEYS, Run, read_experiment
from torchtd.cli.flags import add_options
from torchtd.cli.options import TRAINING
from torchtd.cli.output import add_output, folder_for, folder_name, stacked
from torchtd.cli.parser import Parser, path
from torchtd.cli.registry import PARTS, Imports
from torchtd.results.files import reading
from torchtd.results.folders import claimed
from torchtd.results.lock import held
from torchtd.results.serialize import is_built_in
from torchtd.results.tables import write_csv

DESCRIPTION = """Train every environment of an experiment file with every rule. Flags override the file.

  seeds = 30
  episodes = 500
  env = "cliff-walking"

  [[rule]]
  name = "sarsa"
  alpha = [0.1, 0.5]"""
COPY, CALL = "experiment.toml", "experiment.json"  # the file, and where and with which flags it was run


def main(argv: Sequence[str]) -> None:
    parser = Parser("run", DESCRIPTION, usage="torchtd run FILE [options]")
    parser.add_argument("file", type=path, metavar="FILE", help="the experiment, in TOML")
    add_import(parser)
    add_options(parser, TRAINING)
    add_output(parser, "the file's out, or runs/FILE")
    add_oversight(parser)
    arguments = parser.read(argv)
    file, imports = arguments["file"], Imports.only(arguments.get("import", ()))
    flags = {name: arguments.pop(name) for name in TRAIN_KEYS if name in arguments}
    experiment = read_experiment(file, file.parent, imports, flags)
    arguments = experiment.defaults | arguments
    with claimed(folder_for(arguments, Path("runs", folder_name(file.stem)))) as folder:
        try:
            (folder / COPY).write_text(experiment.text, encoding="utf-8")
            (folder / CALL).write_text(json.dumps({"in": str(file.parent.resolve()), "flags": flags}), encoding="utf-8")
            _carry_out(experiment.runs, folder, arguments, imports)
        finally:
            if not _has_begun(folder):  # nothing is lost, and the folder is free again
                for name in COPY, CALL:
                    (folder / name).unlink(missing_ok=True)


def is_experiment(folder: Path) -> bool:
    return (folder / CALL).is_file()


def resume(folder: Path, arguments: Mapping[str, Any], imports: Imports) -> None:
    """Finish or extend the runs that were begun, and start the others."""
    with held(folder):
        with reading(folder):
            call = json.loads((folder / CALL).read_text(encoding="utf-8"))
            base, flags = Path(call["in"]), dict(call["flags"])
        experiment = read_experiment(folder / COPY, base if base.is_dir() else folder, imports, flags, arguments)
        _carry_out(experiment.runs, folder, experiment.defaults | dict(arguments), imports)


def _has_begun(folder: Path) -> bool:
    return any(is_begun(run) for run in folder.iterdir())


def _carry_out(runs: list[Run], folder: Path, arguments: Mapping[str, Any], imports: Imports) -> None:
    from torchtd.plot.comparison import Comparison  # matplotlib is slow to load

    tables, comparison = {}, Comparison()
    with resumable(folder, arguments, imports, _has_begun), oversight(arguments, imports) as shared:
        for run in runs:
            out, settings = folder / run.name, run.settings
            if is_begun(out):
                again = {name: settings[name] for name in (*BUDGETS, "device") if name in arguments}
                again |= {name: settings[name] for name in PARTS if not is_built_in(settings.get(name))}
                learn = functools.partial(td.resume, out, **again, **shared)
            else:
                learn = functools.partial(td.train, **settings, out=out, **shared)
            print(f"{run.name}: ", end="", flush=True)
            result = report(learn, out)
            tables[run.name] = td.analysis.table(result)
            comparison.add(run.env, run.rule, result)
            del result  # the next run may need its memory
            print()
        write_csv(stacked(tables), folder / "table.csv")
        comparison.draw(folder)
    print(f"wrote {folder}")
