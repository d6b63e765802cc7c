"""torchtd resume"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torchtd as td
from torchtd.cli.commands import run
from torchtd.cli.common import add_import, add_oversight, is_begun, oversight, report, resumable
from torchtd.cli.components import Builder
from torchtd.cli.options import Training, keywords
from torchtd.cli.parser import Parser
from torchtd.cli.registry import PARTS, Imports
from torchtd.config.component import Component
from torchtd.config.sweep import changed
from torchtd.errors import SettingError
from torchtd.results import storage
from torchtd.results.serialize import BUILT_IN, Unloaded, is_built_in


def main(argv: Sequence[str]) -> None:
    parser = Parser("resume", "Finish a run or an experiment that was stopped, or extend its budget.")
    parser.add_argument("run", type=Path, metavar="RUN", help="its folder")
    parser.add_argument("--steps", metavar="N", help="a larger total budget, in steps")
    parser.add_argument("--episodes", metavar="N", help="a larger total budget, in episodes")
    parser.add_argument("--device", help="(default: the run's own)")
    add_import(parser)
    add_oversight(parser)
    arguments = parser.read(argv)
    folder, imports = arguments["run"].expanduser(), Imports.only(arguments.get("import", ()))
    if run.is_experiment(folder):
        run.resume(folder, arguments, imports)
        return
    again = keywords(Training, arguments, Builder()) | _own_parts(folder, imports)
    with resumable(folder, arguments, imports), oversight(arguments, imports) as shared:
        report(lambda: td.resume(folder, **again, **shared), folder)
    print(f"\nwrote {folder}")


def _own_parts(folder: Path, imports: Imports) -> dict[str, Any]:
    """The parts that hold a user's classes, which a folder only describes."""
    if not is_begun(folder):
        return {}
    settings = storage.describe(folder).settings
    return {
        role: _revived(getattr(settings, role), imports) for role in PARTS if not is_built_in(getattr(settings, role))
    }


def _revived(value: Any, imports: Imports) -> Any:
    if isinstance(value, td.Sweep):
        return changed(value, {"values": _revived(value.values, imports)})
    if isinstance(value, tuple):
        return tuple(_revived(part, imports) for part in value)
    if not isinstance(value, Unloaded):
        return value
    if value.fields is None:
        raise SettingError(f"the run uses your own {value.name}, so only td.resume in Python can carry it on")
    for names in *map(vars, imports.modules.values()), BUILT_IN:
        if isinstance(kind := names.get(value.name), type) and issubclass(kind, Component):
            try:
                return kind(**{name: _revived(part, imports) for name, part in value.fields.items()})
            except TypeError as error:
                raise SettingError(f"{value.name} is not as it was when the run began: {error}") from None
    raise SettingError(f"the run uses your own class {value.name}: pass --import with the module that defines it")
