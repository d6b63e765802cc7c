"""torchtd train"""

from collections.abc import Sequence
from pathlib import Path

import torchtd as td
from torchtd.cli.common import add_oversight, oversight, report, resumable
from torchtd.cli.flags import add_options, read_with_parts
from torchtd.cli.options import TRAINING, keywords
from torchtd.cli.output import add_output, folder_for, folder_name
from torchtd.cli.parser import Parser
from torchtd.cli.registry import PARTS, built_in
from torchtd.cli.values import Builder

DESCRIPTION = """Train one learner for each combination of settings and seeds.

A comma list sweeps a setting or a name: --alpha 0.1,0.5 or sarsa,q-learning
A schedule decays a setting: --epsilon linear:1:0.05:episodes=1000 (or {schedules})
Name ENV, RULE, --policy, --features and --optimizer before --help to see their own flags."""


def main(argv: Sequence[str]) -> None:
    description = DESCRIPTION.format(schedules=", ".join(name for name in built_in("schedule") if name != "linear"))
    parser = Parser("train", description, usage="torchtd train ENV RULE (--steps N | --episodes N) [options]")
    add_options(parser, TRAINING)
    add_output(parser, "runs/ENV-RULE")
    add_oversight(parser)
    arguments, builder = read_with_parts(parser, argv, list(PARTS)), Builder()
    settings = builder.parts(arguments) | keywords(TRAINING, arguments, builder)
    folder = folder_for(arguments, Path("runs", folder_name(arguments["env"]["name"], arguments["rule"]["name"])))
    arguments = {name: arguments[name] for name in arguments.keys() - settings.keys()}  # the folder keeps the rest
    with resumable(folder, arguments, builder.imports), oversight(arguments, builder.imports) as shared:
        report(lambda: td.train(**settings, out=folder, **shared), folder)
    print(f"\nwrote {folder}")
