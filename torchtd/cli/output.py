"""Where a command writes, and how it prints a table."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtd.cli.parsing import Parser
from torchtd.folders import unused

if TYPE_CHECKING:
    import pandas

ROWS = 24


def add_output(parser: Parser, default: str) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"a new or empty folder (default: {default})")


def add_quiet(parser: Parser) -> None:
    parser.add_argument("--quiet", dest="progress", action="store_false", default=None, help="show no progress bar")


def folder_for(arguments: dict[str, Any], default: Path) -> Path:
    return arguments.pop("out").expanduser() if "out" in arguments else unused(default)


def show(table: "pandas.DataFrame") -> None:
    def formatted(number: float) -> str:
        return f"{number:,.0f}" if 1e4 <= abs(number) < 1e15 else f"{number:.6g}"

    print(table.to_string(index=False, max_rows=ROWS, float_format=formatted))
