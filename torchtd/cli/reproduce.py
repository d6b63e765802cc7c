"""torchtd reproduce"""

from collections.abc import Sequence
from pathlib import Path

from torchtd.cli.output import add_output, add_quiet, folder_for, show
from torchtd.cli.parsing import Parser
from torchtd.experiments import EXPERIMENTS, reproduce


def main(argv: Sequence[str]) -> None:
    listing = "experiments:\n" + "\n".join(f"  {name:<13}{text}" for name, text in EXPERIMENTS.items())
    parser = Parser("reproduce", "Run a published experiment, and write its pictures and tables.", epilog=listing)
    parser.add_argument("name", nargs="?", metavar="NAME", help="leave it out to list the experiments")
    add_output(parser, "runs/NAME")
    add_quiet(parser)
    arguments = parser.read(argv)
    if "name" not in arguments:
        print(listing)
        return
    folder = folder_for(arguments, Path("runs", arguments["name"]))
    for title, table in reproduce(arguments["name"], folder, arguments.get("progress")).items():
        print(title)
        show(table)
        print()
    print(f"wrote {folder}")
